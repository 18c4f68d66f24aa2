import logging
import threading
import tracemalloc
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse

import tracegrad as tg
from tests.readers.edits import places
from tests.saving.raw import read_raw
from tests.saving.sample import Box, Layer, Model, Pair, sample
from tracegrad.saving import container

DTYPES = [*"?bBhHiIlLefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, "S3", "M8[ns]", "m8[D]"]


@pytest.fixture
def again(tmp_path):
    def again(tree, **options):
        tg.save(tmp_path / "file", tree)
        return tg.load(tmp_path / "file", **options)

    again.path = tmp_path / "file"
    return again


@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_keep_their_bits_and_own_their_memory(again, dtype):
    dtype = np.dtype(dtype)
    bytes_ = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 256, (4, 3 * dtype.itemsize), np.uint8)
    x = bytes_.view(dtype)
    arrays = [x, x.T, x[::-2, 1], x[0, 0, ...], x[:0], x[:, :0], np.broadcast_to(x[0], (2, 3))]
    for old, new in zip(arrays, again(arrays), strict=True):
        assert (type(new), new.dtype, new.shape, new.tobytes()) == (np.ndarray, dtype, old.shape, old.tobytes())
        assert new.flags.owndata and new.flags.writeable
    scalar = again(x[0, 0])
    assert (type(scalar), scalar.tobytes()) == (type(x[0, 0]), x[0, 0].tobytes())


def test_the_other_byte_order_becomes_native(again):
    arrays = [np.array([1, 2], ">i4"), np.array([1j], ">c16"), np.array(["é", "ab"], ">U2")]
    for old, new in zip(arrays, again(arrays, like=arrays), strict=True):
        assert new.dtype.isnative and new.tolist() == old.tolist()


PLAIN = [
    None,
    True,
    -0.0,
    1,
    1.0,
    float("nan"),
    -float("inf"),
    -(2**80),
    1e-320,
    2 - 1j,
    "\ud800\0é",
    b"\xff",
    Path("a"),
]
KEYS = {"b": 1, "a": 2, 3: 3, 2.5: 4, None: 5, (1, ("x",)): 6, b"k": 7, False: 8, np.int8(4): 9, frozenset({1}): 0}


@pytest.mark.parametrize(
    "tree",
    [PLAIN, KEYS, None, (), [[], {}, ((),)], OrderedDict(b=1, a=2), deque([1], 2), [range(3), {1, 2}, np.dtype("f")]],
)
def test_plain_values_come_back_as_they_were(again, tree):
    assert repr(again(tree)) == repr(tree) == repr(again(tree, like=tree))


def test_names_are_readable_and_never_collide(again):
    tree = {"layers": [(np.array(0), np.array(1))], "a.b": np.array(2), "a": {"b": np.array(3)}, "a.b~2": np.array(4)}
    tree |= {
        "__metadata__": np.array(5),
        1: np.array(6),
        "1": np.array(7),
        "\ud800": np.array(8),
        "p": Pair(0, np.array(9)),
    }
    np.testing.assert_equal(again(tree, like=tree), tree)
    names = ["layers.0.0", "layers.0.1", "a.b", "a.b~2", "a.b~2~2", "__metadata__~2", "1", "1~2", "?", "p.b"]
    assert safetensors.numpy.load_file(again.path) == {name: number for number, name in enumerate(names)}


def test_ties_are_kept_and_stored_once(again):
    x, w = np.ones(3), tg.shared(np.float32([1, 2]), "w", strict=True)
    a, b, c, u, v = again([x, x, x.copy(), w, w])
    assert a is b is not c and u is v is not w
    assert (u.name, u.strict, u.dtype, u.get_value().tolist()) == ("w", True, np.float32, [1, 2])
    assert sorted(safetensors.numpy.load_file(again.path)) == ["0", "2", "3"]


def test_classes_are_plain_without_like_and_rebuilt_with_it(again):
    tree = [Pair(1, 2), Layer(3), Box(4), defaultdict(list, a=5), Counter(a=6)]
    plain = [{"w": 1, "b": 2}, {"w": 3, "heads": 2, "activation": "tanh"}, {"children": [4], "data": "box"}, {"a": 5}]
    assert repr(again(tree)) == repr([*plain, {"a": 6}])
    pair, layer, box, *dicts = again(tree, like=[Pair(0, 0), Layer(0), Box(0), defaultdict(list, a=0), Counter(a=0)])
    assert repr([pair, layer, *dicts]) == repr(tree[:2] + tree[3:])
    assert (type(box), vars(box)) == (Box, vars(tree[2]))


@pytest.mark.parametrize("name", ["csr_array", "csc_matrix", "coo_array", "dia_array", "lil_matrix"])
def test_sparse_matrices(again, name):
    dense = np.float32([[0, 1, 0], [2, 0, 3]])
    kind = getattr(scipy.sparse, name)
    for matrix in again(kind(dense)), again(kind(dense), like=kind(0 * dense)):
        assert type(matrix) is kind and matrix.dtype == np.float32 and np.array_equal(matrix.toarray(), dense)


def test_lists(again):
    for xs in tg.List([np.ones(2, "F"), np.ones(0, "F")]), tg.List([1, 2]), tg.List(dtype=bool, ndim=2):
        assert repr(again(xs)) == repr(xs) == repr(again(xs, like=tg.List(dtype=xs.dtype, ndim=xs.ndim)))


@pytest.mark.parametrize("name", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_generators_go_on_where_they_were(again, name):
    def made(seed):
        bits = getattr(np.random, name)
        return [np.random.Generator(bits(seed)), np.random.RandomState(bits(seed)), tg.random.RandomStreams(seed)]

    def draws(new, legacy, stream):
        return [new.random(dtype="f"), new.spawn(1)[0].random(), legacy.normal(), stream.random()]

    originals, others = made(1), made(2)
    draws(*originals)  # which leaves half a word and one normal number in store
    copies = again(originals), again(originals, like=others)
    again(originals, into=others)
    assert draws(*copies[0]) == draws(*copies[1]) == draws(*others) == draws(*originals)


def circle():
    items = [0]
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: 0, ": it is code, not data"),
        (object(), ": a object is not an array"),
        (SimpleNamespace(w=np.ones(1)), ": a SimpleNamespace is not an array"),
        (SimpleNamespace(w=tg.shared(1.0), lock=threading.Lock()), r"\.lock: a lock is not.*tg\.shared_variables"),
        (np.array([None]), ": dtype object"),
        (np.zeros(1, "i4,i4"), ": dtype"),
        (np.ma.array([1]), ": a MaskedArray is more than its elements"),
        ({object(): 1}, ": a object"),
        ({tg.shared(1.0)}, ": a set"),
        (Box(1, object()), ": a object"),
        (circle(), r"\[1\]: this list contains itself"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_path(again, value, message):
    with pytest.raises(tg.UnsupportedError, match=r"cannot save tree\['a'\]\[0\]\.b" + message):
        again({"a": [Pair(1, value)]})
    assert not list(again.path.parent.iterdir())


def test_saving_in_a_trace_is_refused(again):
    with pytest.raises(tg.TracerError, match="save would happen once"):
        tg.jit(again)(1.0)


def test_an_object_is_a_dict_without_a_template(again):
    model = Model(1)
    model.log = logging.getLogger(__name__)
    model = again(model)
    assert model["parts"][1]["owner"] is model and model["parts"][0]["w"] is model["w"]
    assert (model["activation"], model["log"]) == ("tanh", "logger")


def test_version_1_stays_readable():
    loaded, expected = tg.load(Path(__file__).with_name("version1.safetensors"), into=sample(1)), sample(2)
    for tree in loaded, expected:
        model = tree.pop("model")
        tree["draws"] = tree.pop("legacy").rand(), model.stream.random(), model.generator.random()
        tree["state"] = [w.get_value() for w in tg.shared_variables(model)], model.steps, model.losses, model.mean
        tree["sparse"], tree["classes"][None] = tree["sparse"].toarray(), vars(tree["classes"][None])
    assert repr(loaded) == repr(expected)


@pytest.mark.parametrize(
    ("maker", "moments"),
    [("sgd", []), ("momentum", ["velocity"]), ("adam", ["mean", "square"]), ("adamw", ["mean", "square"])],
)
def test_the_state_of_an_optimiser_keeps_the_layout_that_checkpoints_have(again, maker, moments):
    tg.save(again.path, getattr(tg.optim, maker)(0.1).init({"w": np.ones(2, "float32")}))
    found = {name: (x.dtype.name, x.shape) for name, x in read_raw(again.path, "checkpoint", 1)[1].items()}
    assert found == {"step": ("int64", ()), **{f"{name}.w": ("float32", (2,)) for name in moments}}


@pytest.mark.parametrize(("name", "key"), [("MT19937", "pos"), ("Philox", "buffer_pos")])
def test_a_generator_cannot_point_outside_its_buffer(again, name, key):
    tg.save(again.path, np.random.Generator(getattr(np.random, name)(0)))
    contents, arrays = read_raw(again.path, "checkpoint", 1)
    (holder,) = (x for x, field in places(contents) if field == "keys" and key in x["keys"])
    holder["children"][holder["keys"].index(key)]["value"] = -(10**9)
    container.write(again.path, "checkpoint", 1, contents, arrays)
    with pytest.raises(tg.FileFormatError, match=f"impossible {key}"):
        tg.load(again.path)


def test_an_empty_sparse_matrix_is_checked_too(again):
    tg.save(again.path, scipy.sparse.csr_array((2, 2)))
    contents, arrays = read_raw(again.path, "checkpoint", 1)
    arrays["indptr"][1] = 10**9
    container.write(again.path, "checkpoint", 1, contents, arrays)
    with pytest.raises(tg.FileFormatError, match="indptr falls"):
        tg.load(again.path)


@pytest.mark.parametrize("like", [None, [1]])
@pytest.mark.parametrize(
    "node",
    [
        {"kind": "os.system", "children": []},
        {"kind": "array", "tensor": "absent"},
        {"kind": "value", "value": {"scalar": ["O", "00" * 8]}},
        {"kind": "Generator", "children": [{"kind": "value", "value": {"dict": [["bit_generator", "seed"]]}}]},
        [],
    ],
)
def test_nonsense_with_a_right_checksum_is_refused(again, node, like):
    container.write(again.path, "checkpoint", 1, node, {})
    with pytest.raises(tg.FileFormatError, match="is malformed"):
        tg.load(again.path, like=like)


def test_memory_stays_near_one_copy(again):
    x, w = np.ones((1000, 2000)).T, tg.shared(np.ones(2_000_000))
    again(0)
    tracemalloc.start()
    try:
        tg.save(again.path, [x, w])
        saving = tracemalloc.get_traced_memory()[1]
        tg.load(again.path, like=[x, w])
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 0.1 * 32e6 and 32e6 < loading < 1.1 * 32e6


def test_devices(again, gpu):
    host = {"x": np.arange(3.0), "s": np.float32(2), "m": scipy.sparse.csr_array(np.eye(2)), "n": 1}
    tree = {**tg.device_put(host, "cuda"), "w": tg.shared(np.ones(2), device="cuda"), "text": np.array(["a"])}

    def places(tree):
        return [str(x.device) for x in (tree["x"], tree["s"], tree["m"].data, tree["w"])]

    assert places(again(tree)) == places(again(tree, like=tree, device="cpu")) == ["cpu"] * 4
    for loaded in again(tree, like=tree), again(tree, device="cuda"), again(tree, into=tree):
        assert places(loaded) == ["cuda:0"] * 4
        assert repr(tg.device_put({name: loaded[name] for name in host}, "cpu")) == repr(host)
    again(tg.shared(np.full(2, 5.0)), into=tree["w"])
    assert (tree["w"].device, np.asarray(tree["w"]).tolist()) == ("cuda:0", [5, 5])
    with pytest.raises(ValueError, match="lives on cuda:0 for good"):
        tg.load(again.path, into=tree["w"], device="cpu")
