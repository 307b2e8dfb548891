"""A closed set of sentences, embedded by their words, so that similar ones share what is learned."""

from collections.abc import Sequence

from torch import Tensor, nn

from dejavla.backbones.words import Vocabulary
from dejavla.nn.layers import zero_linear


class Phrases(nn.Module):
    """Sentences are told by their position. The one after the last is blank, and embeds as zeros."""

    terms: Tensor

    def __init__(self, sentences: Sequence[str], width: int) -> None:
        super().__init__()
        self.blank = len(sentences)
        listed = [*sentences, ""]
        self.vocabulary = vocabulary = Vocabulary(listed, placed=True)
        terms = vocabulary.encode(listed)
        # Words cannot tell "slot A" from "slot a", nor sentences whose words the vocabulary had no room
        # for. Each of those gets a term of its own, in the padding that ends every row.
        owners: dict[frozenset[int], str] = {frozenset({0}): ""}
        own: dict[str, int] = {}
        for row, (sentence, numbers) in enumerate(zip(listed, terms.tolist(), strict=True)):
            if owners.setdefault(frozenset(numbers), sentence) != sentence:
                terms[row, -1] = own.setdefault(sentence, len(vocabulary) + len(own))
        self.register_buffer("terms", terms, persistent=False)
        self.words = nn.EmbeddingBag(len(vocabulary) + len(own), width, padding_idx=0)

    def forward(self, numbers: Tensor) -> Tensor:
        """int64 [...] to [..., width]."""
        bags = self.words(self.terms[numbers.flatten()])
        return nn.functional.layer_norm(bags, bags.shape[-1:]).view(*numbers.shape, -1)


class PhraseScores(nn.Module):
    """Logits over the sentences and the blank one."""

    def __init__(self, sentences: Sequence[str], width: int) -> None:
        super().__init__()
        self.phrases = Phrases(sentences, width)
        self.query = zero_linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        """[..., width] to float32 [..., sentences + 1]."""
        return (self.query(hidden) @ self.phrases.words(self.phrases.terms).T).float()
