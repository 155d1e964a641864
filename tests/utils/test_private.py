"""Each private name of another library does what dtrain expects, and stands in dtrain/utils/private.py alone.

The tests named test_optional_... need libraries that the job for the oldest torch lacks.
"""

import abc
import ast
import pickle
import pickletools
import random
import re
import sys
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest
import torch
from support.repository import ROOT
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

from dtrain.utils import private


def test_module_tables_hold_a_layers_contents_and_can_be_written():
    layer = nn.BatchNorm1d(2)
    layer.inner = nn.ReLU()
    contents = [list(vars(layer)[name]) for name in private.MODULE_TABLES]
    assert contents == [["weight", "bias"], ["running_mean", "running_var", "num_batches_tracked"], ["inner"]]
    private.parameter_table(layer)["bias"] = bias = nn.Parameter(torch.ones(2))
    private.buffer_table(layer)["running_mean"] = None
    assert layer.bias is bias and layer.running_mean is None


def test_hook_tables_hold_every_kind_of_hook():
    layer = nn.ReLU()
    forward = [layer.register_forward_hook(print), layer.register_forward_pre_hook(print)]
    others = [layer.register_full_backward_hook(print), layer.register_state_dict_pre_hook(print)]
    assert [list(vars(layer)[name]) for name in private.FORWARD_HOOK_TABLES] == [[hook.id] for hook in forward]
    assert {key for table in private.hook_tables(layer) for key in table} == {hook.id for hook in forward + others}


def test_an_rnn_keeps_its_weights_again_in_two_lists():
    layer = nn.GRU(2, 2)
    assert vars(layer)[private.RNN_WEIGHT_LIST][0] is layer.weight_ih_l0
    assert vars(layer)[private.RNN_WEIGHT_REFERENCES][0]() is layer.weight_ih_l0


def test_compiling_adds_a_level_to_names():
    compiled = torch.compile(nn.Linear(1, 1, bias=False), backend="eager")
    assert list(compiled.state_dict()) == [f"{private.COMPILED_PREFIX}weight"]


def test_a_module_is_called_through_what_the_compiler_returns():
    layer = nn.Identity()
    layer.register_forward_hook(lambda _, given, result: result + 1)
    call = private.plain_call(layer)
    with private.replacing_call(layer, lambda x: 10 * call(x)):
        assert layer(1) == 20
    assert layer(1) == 2


def test_an_optimizers_hooks_and_its_replaced_step_are_found():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert not any(private.step_hook_tables(optimizer)) and not private.has_replaced_step(optimizer)
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(print)
    with register_optimizer_step_pre_hook(print), register_optimizer_step_post_hook(print):
        assert list(map(len, private.step_hook_tables(optimizer))) == [1] * 4
    optimizer.step = print
    assert private.has_replaced_step(optimizer)


@pytest.mark.medium
def test_the_compilers_errors_and_graphs_are_recognised():
    from torch._inductor import exc

    graphs = []
    capture = partial(torch.compile, backend=lambda module, _: graphs.append(module) or module, fullgraph=True)
    capture(lambda x: checkpoint(torch.sin, x, use_reentrant=False))(torch.ones(1))
    capture(lambda x: x.sin())(torch.ones(1))
    assert list(map(private.has_activation_checkpoints, graphs)) == [True, False]

    with pytest.raises(RuntimeError) as untraceable:
        capture(lambda x: 1 if x > 0 else 2)(torch.ones(1))
    assert private.is_compiler_error(untraceable.value) and not private.is_compiler_error(RuntimeError())
    assert not private.is_missing_compiler(untraceable.value)
    assert private.is_missing_compiler(exc.InductorError(exc.InvalidCxxCompiler(), None))
    assert private.is_missing_compiler(exc.TritonMissing(None))
    assert private.is_inductor_error(exc.TritonMissing(None)) and not private.is_inductor_error(untraceable.value)


@pytest.mark.slow
def test_inductor_compiles_a_graph_from_dynamo():
    backend = partial(private.compile_with_inductor, options={"max_autotune": False})
    assert torch.compile(lambda x: 2 * x + 1, backend=backend)(torch.ones(1)) == 3


@pytest.mark.medium
def test_dynamo_leaves_a_refused_function_and_numpys_draws_to_eager_mode():
    def refuse(guards):
        raise private.trace_refusal("why")

    refusing = partial(torch.compile, lambda x: x + torch.compiler.is_compiling(), backend="eager")
    with pytest.raises(RuntimeError, match="why") as refused:
        refusing(fullgraph=True, options={"guard_filter_fn": refuse})(torch.zeros(1))
    assert private.is_compiler_error(refused.value)
    assert refusing(options={"guard_filter_fn": refuse})(torch.zeros(1)) == 0

    np.random.seed(0)
    with private.keeping_numpy_rng():
        drawn = torch.compile(lambda x: x + torch.as_tensor(np.random.rand(1)), backend="eager")(torch.zeros(1))
    assert drawn.item() == np.random.RandomState(0).rand()


def test_the_hooks_on_all_layers_are_found():
    kinds = "forward", "forward_pre", "full_backward", "full_backward_pre"
    handles = [getattr(nn.modules.module, f"register_module_{kind}_hook")(print) for kind in kinds]
    counts = list(map(len, private.global_hook_tables()))
    for handle in handles:
        handle.remove()
    assert counts == [1] * 4


def test_attention_is_reset_by_its_private_method():
    layer = nn.MultiheadAttention(2, 1)
    nn.init.ones_(layer.in_proj_bias)
    private.reset_method(layer)()
    assert not layer.in_proj_bias.any()
    assert private.reset_method(nn.ReLU()) is None


def test_views_share_a_storage_id_that_outlasts_a_resize():
    tensor, other = torch.ones(4), torch.ones(4)
    first = private.storage_id(tensor)
    assert first == private.storage_id(tensor[2:]) != private.storage_id(other)
    assert private.view_base(tensor[2:]) is tensor and private.view_base(tensor) is None
    tensor.untyped_storage().resize_(1024)
    assert private.storage_id(tensor) == first


def test_a_tensors_hooks_are_silent_once_their_tables_are_cleared():
    leaf, calls = torch.ones((), requires_grad=True), []
    leaf.register_hook(calls.append)
    leaf.register_post_accumulate_grad_hook(calls.append)
    leaf.backward()
    assert len(calls) == 2
    hooks = dict(private.gradient_hooks(leaf))
    private.gradient_hooks(leaf).clear()
    private.post_accumulate_hooks(leaf).clear()
    leaf.backward()
    assert len(calls) == 2
    private.set_gradient_hooks(other := torch.ones((), requires_grad=True), hooks)
    other.backward()
    assert len(calls) == 3


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_a_step_changes_no_attribute_of_an_optimizer_but_its_bookkeeping(kind):
    optimizer = kind([param := torch.ones(1, requires_grad=True)], fused=True)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    before, param.grad = dict(vars(optimizer)), torch.ones(1)
    optimizer.step()
    changed = {name for name, value in vars(optimizer).items() if before.get(name) is not value}
    assert changed and changed <= private.OPTIMIZER_BOOKKEEPING


def test_autograd_nodes_are_numbered_in_order():
    leaf, first = torch.ones((), requires_grad=True), private.next_node_number()
    assert [private.node_number((leaf * 2).grad_fn) for _ in range(2)] == [first, first + 1]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_reentrant_checkpoint_is_known_by_its_node(reentrant):
    result = checkpoint(torch.sin, torch.ones(2, requires_grad=True), use_reentrant=reentrant)
    assert private.is_reentrant_checkpoint(result.grad_fn) == reentrant


@pytest.mark.parametrize("present", [True, False])
@pytest.mark.parametrize(
    ("method", "operands", "expected"),
    [
        ("mul_", [2.0], 8),
        ("mul_", [torch.tensor(2.0)], 8),
        ("add_", [[torch.ones(2)]], 5),
        ("sub", [[torch.ones(2)]], 3),
        ("copy_", [[torch.ones(2)]], 1),
        ("lerp_", [[torch.zeros(2)], 0.25], 3),
    ],
)
def test_foreach_gives_the_same_with_and_without_torchs_function(method, operands, expected, present, monkeypatch):
    function = getattr(torch, f"_foreach_{method}")
    if not present:
        monkeypatch.delattr(torch, f"_foreach_{method}")
    found = private.foreach.__wrapped__(method)
    assert (found is function) == present
    tensors = [torch.full([2], 4.0)]
    returned = found(tensors, *operands)
    assert (tensors if method.endswith("_") else returned)[0].tolist() == [expected] * 2


def test_a_dispatch_mode_sees_which_arguments_an_operation_writes():
    written = []

    class Watching(private.dispatch_mode_class()):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            schema = private.schema(func)
            written.append((schema.is_mutable, [argument.name for argument in schema.arguments if argument.is_write]))
            return func(*args, **(kwargs or {}))

    tensor = torch.ones(2)
    with Watching():
        tensor.neg().neg_()
    assert written == [(False, []), (True, ["self"])]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_onednn_computes_a_linear_layer():
    given = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3), torch.ones(4)
    assert torch.equal(private.onednn_linear()(*given, "none", (), ""), nn.functional.linear(*given))


@pytest.mark.filterwarnings("ignore:(?s).*verrid")
def test_a_temporary_kernel_ends_with_its_context():
    ones = torch.ones(1, 1)
    with private.temporary_kernels() as library:
        library.impl("mm", lambda left, right: left + right, "CPU")
        assert torch.mm(ones, ones) == 2
    assert torch.mm(ones, ones) == 1


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # torch replaces it
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_fsdp_marks_a_layer_and_can_be_made_to_forget_it(mesh):
    from torch.distributed._composable_state import _get_module_state
    from torch.distributed.fsdp import fully_shard

    layer = fully_shard(nn.Linear(2, 2), mesh=mesh)
    assert any(str(name).startswith(private.FSDP_ATTRIBUTE_PREFIX) for name in vars(layer))
    assert private.local_tensor(layer.weight) is private.local_tensor(layer.weight)
    private.local_tensor(layer.weight).detach().fill_(3)
    assert layer.weight.full_tensor().tolist() == [[3, 3], [3, 3]]
    assert _get_module_state(layer) is not None
    private.forget_fsdp_state(layer)
    assert _get_module_state(layer) is None


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_private_names_in_a_distributed_checkpoints_index_are_those_listed(tmp_path):
    from torch.distributed.checkpoint import save

    found = {}

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            if name.startswith("_"):
                found.setdefault(module, set()).add(name)
            return super().find_class(module, name)

    save({"weight": torch.ones(2)}, checkpoint_id=tmp_path, no_dist=True)
    with (tmp_path / ".metadata").open("rb") as file:
        Noting(file).load()
    assert found == private.SHARDED_INDEX_NAMES


def test_a_collator_uses_the_given_functions_or_else_the_public_one(monkeypatch):
    by_type = {int: lambda column, collate_fn_map: sum(column)}
    assert private.collator(by_type)([{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]) == {"a": 3, "b": ["x", "y"]}
    monkeypatch.setattr(private, "_collate_parts", lambda: None)
    assert private.collator(by_type) is default_collate


def test_a_loaders_workers_are_shut_down():
    iterator = iter(DataLoader(range(9), num_workers=1, multiprocessing_context="fork"))
    private.shut_down_workers(iterator)
    assert [worker.is_alive() for worker in iterator._workers] == [False]


def test_transformers_initialises_a_layer():
    from transformers import PretrainedConfig, PreTrainedModel

    layer = nn.Linear(2, 2)
    private.layer_initializer(PreTrainedModel(PretrainedConfig()))(layer)
    assert not layer.bias.any()


def test_a_models_validators_are_found():
    class Settings(pydantic.BaseModel):
        width: int = 1

        @pydantic.model_validator(mode="after")
        def whole(self):
            return self

        @pydantic.field_validator("width")
        @classmethod
        def field(cls, value):
            return value

    assert private.validators(Settings) == [Settings.field, Settings.whole]
    assert private.validators(pydantic.create_model("Plain")) == []


def pickled_maker(value):
    """The "module:name" of what a pickle calls to make the value again."""
    codes = pickletools.genops(pickle.dumps(value, 3))
    return next(name.replace(" ", ":") for code, name, _ in codes if code.name == "GLOBAL")


def test_the_patterns_match_what_python_and_numpy_call_their_objects():
    assert re.fullmatch(private.RESOURCE_MODULES, type(threading.Lock()).__module__)
    assert type(abc.ABC._abc_impl).__module__ == private.ABC_MODULE
    assert re.fullmatch(private.SAFE_STDLIB_NAMES, pickled_maker(re.compile("a")))
    assert re.fullmatch(private.SAFE_STDLIB_NAMES, f"{random.Random.__base__.__module__}:Random")
    assert re.fullmatch(private.SAFE_CONSTRUCTOR_NAMES, pickled_maker(np.float32(1)))
    assert re.fullmatch(private.SAFE_CONSTRUCTOR_NAMES, f"{torch.Generator.__module__}:Generator")


def test_optional_pandas_and_arrow_are_pickled_by_the_listed_makers():
    import pandas
    import pyarrow

    for value in pandas.Index([1]), pyarrow.array([1]):
        assert re.fullmatch(private.SAFE_CONSTRUCTOR_NAMES, pickled_maker(value))


def test_optional_datasets_has_the_listed_stages():
    from datasets import iterable_dataset

    assert vars(iterable_dataset).keys() >= private.STREAM_STAGES_SAVED_IN_FULL


def test_optional_horovod_listens_at_the_socket_found():
    worker = pytest.importorskip("horovod.runner.elastic.worker")
    manager = worker.WorkerNotificationManager()
    assert manager._service is None
    manager._service = service = worker.WorkerNotificationService(b"key", None, manager)
    try:
        assert private.notification_socket(manager).getsockname()[1] == service.get_port()
    finally:
        service.shutdown()


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (private.buffer_table, "_buffers"),
        (private.validators, "__pydantic_decorators__"),
        (private.notification_socket, "_service"),
    ],
)
def test_a_missing_attribute_is_named(function, name):
    with pytest.raises(private.Unsupported, match=f"needs .*{name}.* Upgrade dtrain"):
        function(SimpleNamespace())


@pytest.mark.medium
def test_optional_a_lightning_module_holds_its_trainer_and_its_hparams_argument():
    from lightning import LightningModule

    class Module(LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)

    module = Module({"width": 3})
    assert (private.lightning_trainer(module), private.hparams_argument(module)) == (None, "config")
    optimizers = ["first", "second"]
    module.trainer = trainer = SimpleNamespace(strategy=SimpleNamespace(**{private.LIGHTNING_OPTIMIZERS: optimizers}))
    assert private.lightning_trainer(module) is trainer
    assert module.optimizers() is optimizers


@pytest.mark.medium
def test_optional_a_metric_holds_its_last_batchs_value():
    from torchmetrics import SumMetric

    metric = SumMetric()
    metric.update(1)
    assert private.last_batch_value(metric) is None
    metric(2)
    assert private.last_batch_value(metric) == 2


def test_a_missing_base_class_fails_only_when_it_is_used(monkeypatch):
    monkeypatch.delattr("torch.utils._python_dispatch.TorchDispatchMode")
    mode = type("Mode", (private.dispatch_mode_class(),), {})
    with pytest.raises(private.Unsupported, match="TorchDispatchMode for rehearsing a step"):
        mode()


def foreign_names(source):
    """The private names that the code imports or has as strings, and does not define. ruff finds the attributes."""
    imported, quoted, own = set(), set(), {"_fields", "_replace", "_asdict"}  # a namedtuple's are public
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module=str(name)) | ast.alias(name=name):
                imported.update(name.split("."))
            case ast.Constant(value=str(text)):
                quoted.add(text)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name):
                own.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                own.add(name)
            case ast.JoinedStr(values=parts) | ast.Call(ast.Attribute(attr="endswith" | "removesuffix"), parts):
                own.update(part.value for part in parts if isinstance(part, ast.Constant))  # suffixes, not names
    return {name for name in imported | (quoted - own) if re.fullmatch(r"_(?!dtrain_)[A-Za-z][\w.]*", name)}


def test_no_other_file_imports_or_quotes_a_private_name():
    assert foreign_names("from a._b import _c\nimport d._e\ngetattr(f, '_g')") == {"_b", "_c", "_e", "_g"}
    files = {*ROOT.glob("dtrain/**/*.py"), *ROOT.glob("apps/**/*.py")} - {ROOT / "dtrain/utils/private.py"}
    found = {str(file.relative_to(ROOT)): foreign_names(file.read_text()) for file in files}
    assert {file: names for file, names in found.items() if names} == {}
