import dataclasses
import json
from collections import OrderedDict

import numpy as np
import scipy.sparse

import tracegrad as tg
from tracegrad.saving.structures import decode_structure, encode_structure


def by_way_of_json(value):
    leaves, structure = tg.tree.flatten(value, sparse="whole")
    return tg.tree.unflatten(decode_structure(json.loads(json.dumps(encode_structure(structure)))), leaves)


def test_built_in_containers_come_back():
    value = {"z": (1, [2, None]), "a": OrderedDict({(1, b"x"): 3, 2.5: 4}), "list": tg.List([np.ones(2)])}
    assert repr(by_way_of_json(value)) == repr(value)
    assert np.array_equal(by_way_of_json(scipy.sparse.csc_array(np.eye(2))).toarray(), np.eye(2))


def test_a_class_becomes_a_named_tuple():
    @dataclasses.dataclass
    class Layer:
        w: int
        b: int
        activation: object = tg.tree.static(default=np.tanh)

    assert repr(by_way_of_json(Layer(1, 2))) == "Layer(w=1, b=2)"
