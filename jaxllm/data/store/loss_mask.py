"""How an example is stored: each value is twice a token id, plus one if it is trained on."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

MaskedTokenIds = NDArray[np.uint32]


def pack_loss_mask(token_ids: ArrayLike, loss_mask: ArrayLike) -> MaskedTokenIds:
    return 2 * np.asarray(token_ids, np.uint32) + np.asarray(loss_mask, np.uint32)


def get_token_ids(values: MaskedTokenIds) -> NDArray[np.int32]:
    return (values >> 1).astype(np.int32)


def get_loss_mask(values: MaskedTokenIds) -> NDArray[np.bool_]:
    return (values & 1).astype(bool)
