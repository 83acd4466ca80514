"""Guesses a sequence's next tokens, so that one pass over the weights can confirm several.

A draft is kept only if it is the very token that the model then samples. So drafts change the speed, never the answer.
"""
