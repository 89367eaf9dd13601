from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from torch import Tensor, nn

from slotrec.core import Batch, Choices, Ragged, Schema, TableSpec, Vocabulary
from slotrec.metrics import Metric
from slotrec.metrics.correlation import Spearman
from slotrec.models.base import Outputs
from slotrec.models.chooser import Cutoffs, places_in
from slotrec.models.inputs import Inputs
from slotrec.models.losses import Loss
from slotrec.models.options import AnyCase, Size, Slot, Strength, require
from slotrec.models.recommender import LossOptions, Recommender

OTHER, SIMILARITY = "other", "similarity"  # the slots of a pair of words that people have judged


class Word2Vec(Recommender):
    """Skip-gram with negative sampling (arXiv:1310.4546).

    It trains a word's vector against its neighbours' output vectors. Its top list goes by cosine among the former.
    """

    @dataclass(frozen=True, kw_only=True)
    class Config(LossOptions):
        loss: Annotated[Loss, AnyCase] = "logistic"
        init_std: Strength = 0.01
        word_slot: Slot = "word"
        sparse_feature_dim: Size = 100
        recall_k: Cutoffs = (1, 10)

    pooling: ClassVar[Literal["sum", "mean"]] = "sum"

    def __init__(self, config: Config, schema: Schema) -> None:
        super().__init__(config, schema)
        require(schema.sparse, [config.word_slot], "hyper_parameters.word_slot")
        self.word_slot, self.choices = config.word_slot, Choices(config.word_slot, (config.word_slot,))
        self.optional = (*self.optional, OTHER, SIMILARITY)
        dim, std = config.sparse_feature_dim, config.init_std
        self.tables = {
            "word": TableSpec(dim=dim, slots=(self.word_slot, OTHER), pooling=self.pooling, init_std=std),
            "item": TableSpec(dim=dim, slots=(), sequences=(self.item_slot,), init_std=std),
        }

    def adopt(self, vocabulary: Vocabulary) -> None:
        """Negatives need only their output vectors, and the top list only the words'."""
        ids = Ragged.from_array(vocabulary.ids)
        super().adopt(replace(vocabulary, items=Batch.of_slots({self.item_slot: ids})))
        self.offered = vocabulary.items.with_slot(self.item_slot, ids)

    def encode_query(self, inputs: Inputs) -> Tensor:
        return inputs.pooled("word", self.word_slot)

    def forward(self, inputs: Inputs) -> Outputs:
        outputs = dict(super().forward(inputs))
        if SIMILARITY in inputs.schema.dense_columns and not self.training:
            first, second = (places_in(self.item_ids, inputs.ids(slot)[:, 0]) >= 0 for slot in (self.word_slot, OTHER))
            cosine = nn.functional.cosine_similarity(self.encode_query(inputs), inputs.pooled("word", OTHER))
            outputs |= {"logit": cosine, "known": first & second}
        return outputs

    def for_search(self, queries: Tensor) -> Tensor:
        return nn.functional.normalize(queries, dim=2)

    def searched(self, candidates: Inputs, items: Tensor) -> Tensor:
        return nn.functional.normalize(self.encode_query(candidates))

    def metrics(self) -> list[Metric]:
        return [*super().metrics(), Spearman(SIMILARITY)]
