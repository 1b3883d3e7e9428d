"""How the user wants a server started. Start-up imports this, so it is light."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from gguf_graft.errors import InputError

if TYPE_CHECKING:
    from gguf_graft import Build, Observer, ServeSettings


@dataclass(frozen=True)
class Launch:
    """All but the last two are arguments of `serve_settings`."""

    server_args: Sequence[str] | None = None
    ctx: int | None = None
    draft: int | None = None
    draft_model: str | None = None
    lookup: int | None = None
    mmproj: str | None = None
    cache_type: str | None = None
    recipe: str | None = None
    rpc: Sequence[str] | None = None
    invariant: bool = True
    margin: int | None = None
    server: str | None = None
    stock: bool = False

    def settings(self, model: str, observer: Observer, **more: Any) -> ServeSettings:
        """Files go by any name, and are fetched, unless `opened` is there to take headers."""
        from gguf_graft.serving.rpc import find_workers
        from gguf_graft.serving.settings import serve_settings
        from gguf_graft.workflows import naming

        given = {field.name: getattr(self, field.name) for field in fields(self)[:-2]}
        given |= {"rpc": find_workers(self.rpc or ()), "server_args": self.server_args or ()}
        given["recipe"] = self.recipe or naming.own_recipe(model)
        resolve = naming.locate if "opened" in more else naming.fetch
        model = resolve(model, observer)
        if self.mmproj == "auto":
            given["mmproj"] = naming.projector_for(model, given["recipe"])
        for name in ("draft_model", "mmproj"):
            given[name] = given[name] and resolve(given[name], observer)
        return serve_settings(model, observer=observer, **given, **more)

    def build(self, observer: Observer) -> Build:
        from gguf_graft.engine.fork import choose_build

        return choose_build(self.server, stock=self.stock, observer=observer)

    def existing_build(self) -> Build | None:
        from gguf_graft.engine.fork import existing_build

        return existing_build(self.server, stock=self.stock)

    def refuse(self, reason: str, *, but: tuple[str, ...] = ()) -> None:
        """Refuse whichever of these options were given."""
        names = {"server_args": "a further argument", "invariant": "--no-invariant"}
        for field in fields(self):
            if field.name not in but and getattr(self, field.name) not in (field.default, []):
                refuse(reason, {names.get(field.name, f"--{field.name.replace('_', '-')}"): True})


def refuse(reason: str, given: Mapping[str, object]) -> None:
    """An option that would be ignored is an error."""
    for option, value in given.items():
        if value is not None and value is not False and value != []:
            raise InputError(f"{option} does not apply {reason}", "Leave it out.")
