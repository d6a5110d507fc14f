"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Container

from jaxbatch.engine.input.tokenizer import Tokenizer
from jaxbatch.engine.reply_form import ReplyForm
from jaxbatch.sampling_params import SamplingParams

_SURROGATES = range(0xD800, 0xE000)


class Stops:
    """A request's stop strings, each by what is looked for in the text.

    A special token that is skipped has no text. If a stop string spells it, a surrogate stands in
    for it, in the text and in that string. No decoded text holds one.
    """

    def __init__(
        self, params: SamplingParams, form: ReplyForm, tokenizer: Tokenizer, skipped: Container[int]
    ) -> None:
        self.included, self.reasoning = params.include_stop_str_in_output, form.reasoning
        self.opening, self.closing = form.think.opening, form.think.closing
        if form.think.answer_header and form.reasoning != "never":  # no content comes before it
            self.reasoning, self.closing = "open", form.think.answer_header
        self.stand_ins: dict[int, str] = {}  # by token
        self.in_content: dict[str, str] = {}
        self.in_reasoning: dict[str, str] = {}  # only those with a tag or a special token
        for stop in params.stop:
            parts = tokenizer.split_special(stop)
            for place in range(1, len(parts), 2):
                if (token := tokenizer.special_by_text[parts[place]]) in skipped:
                    unused = chr(_SURROGATES[len(self.stand_ins) % len(_SURROGATES)])
                    parts[place] = self.stand_ins.setdefault(token, unused)
            self.in_content |= (forms := {stop: stop, "".join(parts): stop})
            if parts[1:] or any(tag in stop for tag in form.tags):
                self.in_reasoning |= forms
        self.first_characters = {form[0] for form in self.in_content}
        self.without_stand_ins = dict.fromkeys(map(ord, self.stand_ins.values()))


class StopFinder:
    """For one sample."""

    def __init__(self, stops: Stops) -> None:
        self._stops, self._held = stops, ""
        # "possible", "open", then "closed" until the content begins, and "never" from there on.
        self._reasoning: str = stops.reasoning
        self._recent = ""  # while "possible", all of the text, unsearched; while "open", its end

    def add(self, new: str, may_stop: bool) -> tuple[str, str | None]:
        """The text that is released, and the stop string that is now complete, if any."""
        released = ""
        if self._reasoning != "never":
            thought, new = self._split(new)
            released, stop = self._search(thought, self._stops.in_reasoning, may_stop)
            if stop is not None or not new:
                return released, stop
        text, stop = self._search(new, self._stops.in_content, may_stop)
        return released + text, stop

    def flush(self) -> str:
        rest = self._held + (self._recent if self._reasoning == "possible" else "")
        self._held = self._recent = ""
        return rest.translate(self._stops.without_stand_ins)

    def _split(self, text: str) -> tuple[str, str]:
        """Into reasoning, with its tags and the white space after it, and content."""
        thought, opening, closing = "", self._stops.opening, self._stops.closing
        if self._reasoning == "possible":
            text, self._recent = self._recent + text, ""
            if text.lstrip().startswith(opening):
                self._reasoning = "open"
            elif opening.startswith(text.lstrip()):
                self._recent = text
                return "", ""
            else:
                self._reasoning = "never"
        if self._reasoning == "open":
            before, tag, _ = (joined := self._recent + text).partition(closing)
            if not tag:
                self._recent = joined[-len(closing) :]
                return text, ""
            end = len(before + tag) - len(self._recent)
            thought, text, self._reasoning = text[:end], text[end:], "closed"
        if self._reasoning == "closed":
            content = text.lstrip()
            thought, text = thought + text.removesuffix(content), content
            self._reasoning = "never" if content else "closed"
        return thought, text

    def _search(self, new: str, stops: dict[str, str], may_stop: bool) -> tuple[str, str | None]:
        text, seen, hidden = self._held + new, len(self._held), self._stops.without_stand_ins
        if (firsts := self._stops.first_characters).isdisjoint(text):  # as for most tokens
            return text.translate(hidden), None
        if may_stop:
            found = [(text.find(form, max(seen - len(form) + 1, 0)), form) for form in stops]
            if matches := [(at + len(form), at, stops[form]) for at, form in found if at >= 0]:
                _, at, stop = min(matches)  # the first to be complete, however the text is split
                self._held = ""
                return text[:at].translate(hidden) + stop * self._stops.included, stop
        places = [at for at, character in enumerate(text) if character in firsts]
        starts = (at for at in places for stop in stops if stop.startswith(text[at:]))
        release = next(starts, len(text))
        self._held = text[release:]
        return text[:release].translate(hidden), None
