import numpy as np
import torch
from torch.utils.data import TensorDataset

import support
from untrain.data.dataset import Records
from untrain.data.schema import Schema
from untrain.models.classifier_inspection import inspect_model
from untrain.models.logit_cache import LogitCache


def test_each_record_is_scored_once_for_the_same_weights():
    inputs, labels = support.create_blobs(20, 0)
    module = support.create_mlp()
    records = Records(TensorDataset(inputs, labels), "holdout", Schema(), module.forward, [])
    model, cache, row_counts = inspect_model(module, records, "model"), LogitCache(), []
    model.module.register_forward_pre_hook(lambda _, args: row_counts.append(len(args[0])))
    for indices in ([7, 3, 9], [9, 1, 3, 1, 0], [0, 7]):
        torch.testing.assert_close(cache.predict_logits(model, records, np.array(indices)), module(inputs[indices]))
    assert row_counts == [3, 2]
    model.module[-1].bias.data += 1
    torch.testing.assert_close(cache.predict_logits(model, records, np.array([0, 7])), module(inputs[[0, 7]]) + 1)
