"""Replies with parts: thinking, an answer and tool calls. A Layout gives both their grammar and their parser."""
