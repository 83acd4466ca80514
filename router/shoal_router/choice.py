"""One choice of a request: turns what the shards report about its sequence into events."""

from shoal_proto import shard_pb2
from shoal_router.request import Chat, Event, Finish, Prompt, Request, Token
from shoal_router.scheduling.progress import Progress
from shoal_router.scheduling.sequence import Sequence
from shoal_router.text.detokenizer import Detokenizer
from shoal_router.text.stops import StopMatcher
from shoal_router.text.tokenizer import Tokenizer
from shoal_router.tools.layout import Layout
from shoal_router.tools.parser import ReplyParser

_FINISHES = {shard_pb2.FINISH_END_TOKEN: Finish.END_TOKEN, shard_pb2.FINISH_LENGTH: Finish.LENGTH}


class Choice:
    def __init__(
        self, index: int, request: Request, prompt: Prompt, sequence: Sequence, tokenizer: Tokenizer, layout: Layout
    ) -> None:
        self.index = index
        self.sequence = sequence
        self.num_generated = 0
        # Those that come first, up to the end of its thinking.
        self.num_reasoning = 0
        self.finish: Finish | None = None
        self.last_token_s = 0.0
        self._request = request
        self._special_ids = tokenizer.special_ids
        self._stops = StopMatcher(request.stop, request.dialect.keeps_stop_text) if request.stop else None
        self._parser = ReplyParser(layout) if layout.has_parts else None

        starts_text = isinstance(prompt, Chat) and not prompt.is_continued
        context = [] if starts_text or request.echo else sequence.tokens
        # A first space is part of what a format has matched.
        self._detokenizer = Detokenizer(tokenizer, context, keeps_first_space=bool(layout.format and not request.echo))
        self._echo: list[Token] = []
        if request.echo:
            self._echo += map(self._unscored, sequence.tokens[:1] if sequence.scores_prompt else sequence.tokens)

    @property
    def has_stop_strings(self) -> bool:
        """Including those of the model's generation config."""
        return self._stops is not None

    @property
    def num_cached(self) -> int:
        return self.sequence.num_cached or 0

    @property
    def seed(self) -> int | None:
        """None when decoding is greedy."""
        sampling = self.sequence.sampling
        return sampling.seed if sampling.temperature else None

    def advance(self, progress: Progress) -> Event | None:
        if progress.scores:
            self._echo += map(self._scored, progress.scores)
        if not progress.ids:
            return None
        event = Event(self.index, "", [], _FINISHES.get(progress.finish), self._echo)
        self._echo = []
        if self._request.max_tokens == 0:  # Shards always generate a token.
            event.finish = Finish.LENGTH
            return event

        scored_tokens = progress.scored_tokens
        end_token_index = len(progress.ids) - 1 if progress.finish == shard_pb2.FINISH_END_TOKEN else None
        is_plain_text = self._stops is None and self._parser is None
        for index, id in enumerate(progress.ids):
            token = self._scored(scored_tokens[index]) if scored_tokens else self._unscored(id)
            event.tokens.append(token)
            if index == end_token_index:
                token.special = True
            elif is_plain_text:
                event.text += "" if token.special else token.text
            elif stop := self._add(token, event):
                event.finish, event.stop_string = Finish.STOP_STRING, stop
                break
        if self._parser:
            self._add_parts(self._parser, event)
        if event.finish and self._stops:
            event.text += self._stops.flush()
        self.num_generated += len(event.tokens)
        return event

    def _unscored(self, id: int) -> Token:
        return Token(id, self._detokenizer.add(id), None, id in self._special_ids)

    def _scored(self, output: shard_pb2.Token) -> Token:
        id, others = output.id, output.top_ids[:]
        are_special = map(self._special_ids.__contains__, others)
        top = tuple(map(Token, others, self._detokenizer.peek(others), output.top_logprobs[:], are_special))
        return Token(id, self._detokenizer.add(id), output.logprob, id in self._special_ids, top)

    def _add(self, token: Token, event: Event) -> str | None:
        """Adds to the event's text as much of the token as can be sent. Returns the stop string that it completes."""
        keeps_stop_text = self._request.dialect.keeps_stop_text
        if token.special and (self._parser or not keeps_stop_text) and token.text in self._request.stop:
            return token.text
        if parser := self._parser:
            was_thinking = parser.is_thinking
            parser.feed(token)
            if was_thinking or parser.is_thinking:
                self.num_reasoning = self.num_generated + len(event.tokens)
            return self._add_answer(parser, event)
        if not self._stops or (token.special and not keeps_stop_text):
            return None
        text = self._stops.feed(token.text)
        if not token.special:
            event.text += text
            if keeps_stop_text:
                token.text = text
        return self._stops.matched

    def _add_answer(self, parser: ReplyParser, event: Event) -> str | None:
        """Stop strings apply only here: one in a thought would leave no answer, and one in a call would break it."""
        text, parser.text = parser.text, ""
        event.text += self._stops.feed(text) if self._stops else text
        return self._stops.matched if self._stops else None

    def _add_parts(self, parser: ReplyParser, event: Event) -> None:
        if event.finish and not (self._stops and self._stops.matched):
            parser.finish()
            if stop := self._add_answer(parser, event):
                event.finish, event.stop_string = Finish.STOP_STRING, stop
        event.reasoning, parser.reasoning = parser.reasoning, ""
        if parser.calls and not (self._stops and self._stops.matched):
            event.text += self._stops.flush() if self._stops else ""
            event.tool_calls, parser.calls = tuple(parser.calls), []
        if event.finish is Finish.END_TOKEN and parser.has_whole_calls:
            event.finish = Finish.TOOL_CALLS
