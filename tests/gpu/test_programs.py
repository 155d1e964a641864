import pytest
from support.programs import Contrastive, Detection, Graphs, Pinn, Tbptt, WarmedVae
from support.run_folders import assert_same

import dtrain as dt

pytestmark = pytest.mark.gpu


class Detector(Detection):
    """Without mAP, which needs two more packages."""

    class Settings(Detection.Settings):
        best_metric: str = "score"

    def build_metrics(self):
        return {}

    def valid_step(self, batch):
        return {"score": self.model(batch[0])[0]["scores"].sum()}


NEEDS = {Detector: "torchvision", Graphs: "torch_geometric"}


@pytest.fixture(params=[Tbptt, WarmedVae, Contrastive, Detector, Graphs, Pinn], ids=lambda program: program.__name__)
def program(request):
    pytest.importorskip(NEEDS.get(request.param, "torch"))
    with dt.ctx(deterministic=True):
        yield request.param


def test_it_resumes_to_the_same_bits(program):
    for _ in range(3):
        resumed = dt.train(program, model_dir="run", schedule=[["2 steps", "stop"], ["7 steps", "stop"]])
    assert_same(resumed, dt.train(program))


def test_it_passes_the_check(program):
    report = dt.Trainer(program).check()
    assert report, str(report)


@pytest.mark.parametrize("program", [Contrastive, Graphs, Pinn], indirect=True)
def test_without_draws_on_the_device_it_gives_the_weights_of_the_cpu(program):
    assert_same(dt.train(program), dt.train(program, device="cpu"), 1e-4)
