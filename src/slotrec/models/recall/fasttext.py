from slotrec.models.recall.word2vec import Word2Vec


class FastText(Word2Vec):
    """Skip-gram where a word is the mean of its own vector and its letter n-grams' (arXiv:1607.04606)."""

    pooling = "mean"
