"""A model's planned job, taken apart so that a test can run single steps."""

from planted import planted_job

from slotrec.api.models import model_chooser
from slotrec.config import load_job
from slotrec.core import Batch
from slotrec.paddlerec.weights import paddle_weights
from slotrec.tables import Rule
from slotrec.training import plan_job
from slotrec.training.compute import Compute
from slotrec.training.exchange import Exchange
from slotrec.training.network import Network
from slotrec.training.step import Stepper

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
    stepper = Stepper(exchange.network, compute or Compute(), exchange.training, False, exchange)
    items = ((stepper.prepare(batch, (0, 0, number)), None) for number, batch in enumerate(batches))
    with stepper.running():
        return [stepper.step(step)[1] for step, _ in exchange.feed(items)]
