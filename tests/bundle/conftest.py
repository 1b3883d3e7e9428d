from tests.storage.conftest import pauses, site

__all__ = ["pauses", "site"]
