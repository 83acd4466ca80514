import random

from shoal_router.text.controls import BREAK, Controls


def test_every_spelling_is_broken_even_where_they_overlap_or_one_starts_another():
    rng = random.Random(0)

    def word(most):
        return "".join(rng.choices("<|[a", k=rng.randint(1, most)))

    for _ in range(200):
        spellings, text = tuple(word(5) for _ in range(rng.randrange(8))), word(40)
        expected = "".join(letter + BREAK * text.startswith(spellings, at) for at, letter in enumerate(text))
        assert Controls(spellings).in_text(text) == expected
