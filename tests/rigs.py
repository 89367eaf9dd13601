"""A model's planned job, taken apart so that a test can run single steps."""

from planted import planted_job

from slotrec.api.models import model_chooser
from slotrec.config import load_job
from slotrec.core import Batch
from slotrec.models.catalog import BUILT_IN
from slotrec.paddlerec.weights import paddle_weights
from slotrec.tables import Rule
from slotrec.training import plan_job
from slotrec.training.compute import Compute
from slotrec.training.exchange import Exchange
from slotrec.training.loop import stepper_for
from slotrec.training.network import Network

VARIANTS = [
    ("pnn", {"use_inner_product": False}),
    ("dcn", {"l2_reg_cross": 0.1, "use_batchnorm": True}),
    ("dcn_v2", {"use_low_rank_mixture": True, "is_stacked": True}),
    ("nfm", {"use_batchnorm": True, "loss_type": "square_loss"}),
    ("autoint", {"fc_sizes": [8], "n_interacting_layers": 2}),
    ("fgcnn", {"filters": [2, 3], "new_filters": [1, 2], "pooling_size": [2, 3], "filter_size": 4}),
    ("fibinet", {"bilinear_type": "each"}),
    ("fibinet", {"bilinear_type": "interaction"}),
    ("flen", {"field_groups": [["user", "tags"], ["item", "price"]]}),
    ("wide_deep", {"wide_slots": "tags price", "deep_slots": "user item"}),
    ("finalmlp", {"first_gate_slots": "user"}),
    ("din", {"act": "dice"}),
    ("dien", {"act": "relu"}),
    ("bst", {"n_encoder_layers": 2}),
    ("ncf", {"mode": "ncf_neumf"}),
    ("sasrec", {"num_blocks": 2, "n_head": 2, "loss": "logistic", "negatives": "uniform"}),
    ("gru4rec", {"loss": "top1", "negatives": "in_batch"}),
    ("gnn", {"gnn_propogation_steps": 2, "loss": "bpr", "negatives": "popularity"}),
    ("two_tower", {"fc_sizes": [8], "loss": "hinge"}),
    ("dssm", {"loss": "bpr"}),
    ("textcnn", {"hid_dim": 4}),
    ("listwise", {"pointwise": True}),
    ("tdm", {"child_nums": 3}),
]
SHAPES = [*((name, {}) for name in BUILT_IN), *VARIANTS]
RULE = Rule(kind="sgd", learning_rate=0.05)


class Rig:
    """A model's planned job: its blueprint, four batches to train on, and 300 rows to score."""

    def __init__(self, model, options, batch_size=64):
        job = load_job(planted_job(model, 4 * batch_size, **options), {"dataset.train.batch_size": batch_size})
        (train,), (test,) = plan_job(job, model_chooser(job), importer=paddle_weights)
        self.blueprint, self.batches = train.blueprint, [batch for batch, _ in train.source.read()]
        self.rows = Batch.concat([batch for batch, _ in test.source.read()])

    def network(self, *more):
        return Network(self.blueprint, (RULE, RULE), 0, "cpu", None, *more)

    def trained(self, exchange=None, compute=None):
        exchange = exchange or Exchange(self.network(), True)
        steps(exchange, self.batches, compute)
        return exchange.network


def steps(exchange, batches, compute=None):
    stepper = stepper_for(compute := compute or Compute())(
        exchange.network, compute, exchange.training, False, exchange
    )
    items = ((stepper.prepare(batch, (0, 0, number)), None) for number, batch in enumerate(batches))
    with stepper.running():
        return [stepper.step(step)[1] for step, _ in stepper.feed(items)]
