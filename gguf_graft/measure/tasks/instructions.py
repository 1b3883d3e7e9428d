"""Instructions that a program can check, under the names and arguments that IFEval gives them."""

import importlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, get_type_hints

from pydantic import TypeAdapter, ValidationError

Relation = Literal["less than", "at least"]

_ABBREVIATIONS = "mr mrs ms dr prof st jr sr inc co corp ltd vs u.s u.k a.m p.m"


@dataclass(frozen=True)
class Instruction:
    id: str
    arguments: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.id not in _CHECKS:
            raise ValueError(f"there is no instruction called {self.id}")
        self._values()

    def is_followed(self, text: str) -> bool:
        return bool(text.strip()) and _CHECKS[self.id](text, **self._values())

    def is_loosely_followed(self, text: str) -> bool:
        """Forgiving a first line, a last line, and Markdown's asterisks."""
        lines = text.split("\n")
        cuts = [text, *("\n".join(part).strip() for part in (lines[1:], lines[:-1], lines[1:-1]))]
        return any(self.is_followed(form) for cut in cuts for form in (cut, cut.replace("*", "")))

    def _values(self) -> dict[str, Any]:
        values = {}
        for name, reader in _parameters(self.id).items():
            try:
                values[name] = reader.validate_python(self.arguments.get(name))
            except ValidationError as error:
                raise ValueError(f"{name} of {self.id}: {error.errors()[0]['msg']}") from None
        return values


@cache
def _parameters(name: str) -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(_CHECKS[name])
    return {key: TypeAdapter(hint) for key, hint in hints.items() if key not in ("text", "return")}


def _holds(count: int, relation: Relation, limit: int) -> bool:
    return count < limit if relation == "less than" else count >= limit


def _count(pattern: str, text: str) -> int:
    return len(re.findall(pattern, text, re.MULTILINE))


def _sentences(text: str) -> list[str]:
    """Punkt's rules and a few abbreviations. Its trained tables would need a download."""
    punkt = importlib.import_module("nltk.tokenize.punkt")
    known = punkt.PunktParameters()
    known.abbrev_types.update(_ABBREVIATIONS.split())
    return list(punkt.PunktSentenceTokenizer(known).tokenize(text))


def _parts(text: str, divider: str) -> list[str]:
    """Nothing at all if two dividers have nothing between them."""
    parts = [part.strip() for part in text.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else []


def _has_keywords(text: str, keywords: list[str]) -> bool:
    return all(word.lower() in text.lower() for word in keywords)


def _keyword_count(text: str, keyword: str, relation: Relation, frequency: int) -> bool:
    return _holds(text.lower().count(keyword.strip().lower()), relation, frequency)


def _avoids(text: str, forbidden_words: list[str]) -> bool:
    return not any(_count(rf"(?i)\b{re.escape(word)}\b", text) for word in forbidden_words)


def _letter_count(text: str, letter: str, let_relation: Relation, let_frequency: int) -> bool:
    return _keyword_count(text, letter, let_relation, let_frequency)


def _in_language(text: str, language: str) -> bool:
    """IFEval lets a text pass in which no language can be found."""
    detector: Any = importlib.import_module("langdetect")
    detector.DetectorFactory.seed = 0
    try:
        return bool(detector.detect(text) == language)
    except detector.LangDetectException:
        return True


def _sentence_count(text: str, relation: Relation, num_sentences: int) -> bool:
    return _holds(len(_sentences(text)), relation, num_sentences)


def _paragraph_count(text: str, num_paragraphs: int) -> bool:
    return len(_parts(text, "***")) == num_paragraphs


def _word_count(text: str, relation: Relation, num_words: int) -> bool:
    return _holds(_count(r"\w+", text), relation, num_words)


def _first_word(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = [part.strip() for part in text.split("\n\n")]
    if not 0 < nth_paragraph <= num_paragraphs == len(list(filter(None, paragraphs))):
        return False
    opening = re.match(r"""'*"*([^\s.,?!'"]+)""", paragraphs[nth_paragraph - 1])
    return bool(opening and opening[1].lower() == first_word.lower())


def _placeholders(text: str, num_placeholders: int) -> bool:
    return _count(r"\[[^\[\]\n]*\]", text) >= num_placeholders


def _postscript(text: str, postscript_marker: str) -> bool:
    marker = re.escape(postscript_marker.strip())
    return _count("(?i)" + re.sub(r"\\\.(?=.)", r"\\.\\s?", marker), text) > 0


def _bullets(text: str, num_bullets: int) -> bool:
    return _count(r"^[^\S\n]*-", text) + _count(r"^[^\S\n]*\*[^*].*", text) == num_bullets


def _constrained(text: str) -> bool:
    return _count(r"My answer is (?:yes|no|maybe)\.", text) > 0


def _highlights(text: str, num_highlights: int) -> bool:
    spans = [*re.findall(r"\*([^\n*]*)\*", text), *re.findall(r"\*\*([^\n*]*)\*\*", text)]
    return sum(bool(span.strip()) for span in spans) >= num_highlights


def _sections(text: str, section_spliter: str, num_sections: int) -> bool:
    return _count(rf"{re.escape(section_spliter.strip())}\s?\d+", text) >= num_sections


def _is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"\A```(?:json|Json|JSON)?|```\Z", "", text.strip()))
    except (ValueError, RecursionError):
        return False
    return True


def _has_title(text: str) -> bool:
    titles = re.findall(r"(?m)^(?:(?!<<).)*(<<.+>>)", text)  # one try a line, not one a bracket
    return any(title.lstrip("<").rstrip(">").strip() for title in titles)


def _two_responses(text: str) -> bool:
    parts = _parts(text, "******")
    return len(parts) == len(set(parts)) == 2


def _repeats(text: str, prompt_to_repeat: str) -> bool:
    return text.strip().lower().startswith(prompt_to_repeat.strip().lower())


def _ends_with(text: str, end_phrase: str) -> bool:
    return text.strip().strip('"').lower().endswith(end_phrase.strip().lower())


def _is_quoted(text: str) -> bool:
    return bool(re.fullmatch(r'(?s)".*"', text.strip()))


def _capital_words(text: str, capital_relation: Relation, capital_frequency: int) -> bool:
    split = importlib.import_module("nltk.tokenize").NLTKWordTokenizer().tokenize
    count = sum(word.isupper() for sentence in _sentences(text) for word in split(sentence))
    return _holds(count, capital_relation, capital_frequency)


_CHECKS: dict[str, Callable[..., bool]] = {
    "keywords:existence": _has_keywords,
    "keywords:frequency": _keyword_count,
    "keywords:forbidden_words": _avoids,
    "keywords:letter_frequency": _letter_count,
    "language:response_language": _in_language,
    "length_constraints:number_sentences": _sentence_count,
    "length_constraints:number_paragraphs": _paragraph_count,
    "length_constraints:number_words": _word_count,
    "length_constraints:nth_paragraph_first_word": _first_word,
    "detectable_content:number_placeholders": _placeholders,
    "detectable_content:postscript": _postscript,
    "detectable_format:number_bullet_lists": _bullets,
    "detectable_format:constrained_response": _constrained,
    "detectable_format:number_highlighted_sections": _highlights,
    "detectable_format:multiple_sections": _sections,
    "detectable_format:json_format": _is_json,
    "detectable_format:title": _has_title,
    "combination:two_responses": _two_responses,
    "combination:repeat_prompt": _repeats,
    "startend:end_checker": _ends_with,
    "startend:quotation": _is_quoted,
    "change_case:capital_word_frequency": _capital_words,
    "change_case:english_capital": lambda text: text.isupper() and _in_language(text, "en"),
    "change_case:english_lowercase": lambda text: text.islower() and _in_language(text, "en"),
    "punctuation:no_comma": lambda text: "," not in text,
}
