import io
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch

from learnkit._utils.storable import decoded, encoded, is_storable, storable

VALUES = [
    *(None, True, 2**100, -0.0, "", (), [1, (2.0, {"a"})], {1: {"b": torch.ones(2)}}),
    *(Counter("aab"), OrderedDict(b=1, a=2), deque([np.float32(0.1)], 3), defaultdict(list, a=[deque([1])])),
    *(np.float64(0.1), np.bool_(True), np.arange(6, dtype=np.uint16).reshape(2, 3).T, np.zeros((0, 2)), np.array(1.5)),
]


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_values_come_back_as_they_were_without_running_code(value):
    assert is_storable(value)
    torch.save(encoded(storable(value, "It")), file := io.BytesIO())
    back = decoded(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert (type(back), repr(back)) == (type(value), repr(value))


@pytest.mark.parametrize("value", [print, [object()], {"a": range(2)}, np.array([None])])
def test_other_values_are_refused_by_name(value):
    assert not is_storable(value)
    with pytest.raises(TypeError, match=r"Mine holds a \w+, which cannot be saved"):
        storable(value, "Mine")
