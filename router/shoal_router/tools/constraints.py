"""Finds the grammar that holds a reply to its Layout, or says which part of the request has none."""

from contextlib import suppress
from dataclasses import replace

from shoal_proto.errors import InvalidRequestError, ToolError
from shoal_proto.grammar import attach_prefill
from shoal_router.grammar import Grammars, grammar_of
from shoal_router.request import Dialect
from shoal_router.tools.arguments import Arguments
from shoal_router.tools.grammar import arguments_rules, reply_grammar
from shoal_router.tools.layout import Layout


class Constraints:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._end_tokens = grammars.end_tokens

    def compile(self, layout: Layout, dialect: Dialect) -> tuple[Layout, str]:
        """The layout that can be enforced, and its grammar. It runs in a grammar worker."""
        layout, grammar = self._compile_without_prefill(layout, dialect)
        return layout, self._consume_prefill(layout, grammar, dialect) if layout.prefill else grammar

    def _consume_prefill(self, layout: Layout, grammar: str, dialect: Dialect) -> str:
        field = dialect.name_of("messages")
        with suppress(InvalidRequestError):
            self._grammars.check(grammar := attach_prefill(grammar, layout.prefill), field)
            return grammar
        # The prefill may be valid JSON whose properties are not in the schema's order.
        with suppress(InvalidRequestError):
            grammar = reply_grammar(replace(layout, allows_any_key_order=True), self._end_tokens)
            self._grammars.check(grammar := attach_prefill(grammar, layout.prefill), field)
            return grammar
        names = " or ".join(f"`{dialect.name_of(name)}`" for name in ("format", "tools") if getattr(layout, name))
        message = (
            f"`{field}` ends with an assistant message to continue, but no reply that fits {names} starts with it."
        )
        raise InvalidRequestError(message, field)

    def _compile_without_prefill(self, layout: Layout, dialect: Dialect) -> tuple[Layout, str]:
        format_field, tools_field = dialect.name_of("format"), dialect.name_of("tools")
        if layout.format:
            try:
                grammar = grammar_of(layout.format)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"`{format_field}` cannot be used. {error}", format_field) from None
            self._grammars.check(grammar, format_field)
        if not layout.tools:
            return layout, self._checked(layout, format_field)
        try:
            return layout, self._checked(layout, tools_field)
        except InvalidRequestError:
            tools = {name: self._enforceable(layout, name, tools_field) for name in layout.tools}
            layout = replace(layout, tools=tools)
            return layout, self._checked(layout, tools_field)

    def _checked(self, layout: Layout, field: str) -> str:
        grammar = reply_grammar(layout, self._end_tokens)
        self._grammars.check(grammar, field)
        return grammar

    def _enforceable(self, layout: Layout, name: str, field: str) -> Arguments:
        """Agents offer many tools, with any schema. One that is only offered must not fail the request."""
        arguments = layout.tools[name]
        attempts = [arguments] if layout.must_call or arguments.is_strict else [arguments, *arguments.looser()]
        for attempt in attempts:
            try:
                self._grammars.check(arguments_rules(attempt, "start"), field)
            except InvalidRequestError as error:
                failure = error
            else:
                return attempt
        raise ToolError(f"The parameters of the tool {name!r} cannot be enforced. {failure}", field)
