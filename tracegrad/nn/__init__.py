"""Building blocks of neural networks. Each works on traced values, and on plain arrays outside a trace."""

# ruff: noqa: I001 (it would give each name an import of its own)
from typing import TYPE_CHECKING

from tracegrad.lazy import on_first_use

if TYPE_CHECKING:
    from tracegrad.nn.activations import (
        elu as elu,
        gelu as gelu,
        hard_sigmoid as hard_sigmoid,
        leaky_relu as leaky_relu,
        log_sigmoid as log_sigmoid,
        relu as relu,
        safelog as safelog,
        sig2 as sig2,
        sigmoid as sigmoid,
        silu as silu,
        softplus as softplus,
        tanh2 as tanh2,
        ultra_fast_sigmoid as ultra_fast_sigmoid,
    )
    from tracegrad.nn.attending import attention as attention
    from tracegrad.nn.batch_normalization import batch_norm as batch_norm
    from tracegrad.nn.binary import (
        binarize as binarize,
        pack_signs as pack_signs,
        packed_matmul as packed_matmul,
        shift as shift,
        unpack_signs as unpack_signs,
        xnor_matmul as xnor_matmul,
    )
    from tracegrad.nn.convolution import conv as conv, conv_transpose as conv_transpose
    from tracegrad.nn.detection import nms as nms, roi_pool as roi_pool
    from tracegrad.nn.filtering import conv_outer as conv_outer
    from tracegrad.nn.geometry import output_dim as output_dim
    from tracegrad.nn.local_response import local_response_norm as local_response_norm
    from tracegrad.nn.lookup import embedding as embedding
    from tracegrad.nn.losses import (
        binary_crossentropy as binary_crossentropy,
        categorical_crossentropy as categorical_crossentropy,
        one_hot as one_hot,
    )
    from tracegrad.nn.masks import dropout as dropout
    from tracegrad.nn.normalization import (
        layer_norm as layer_norm,
        log_softmax as log_softmax,
        logsumexp as logsumexp,
        softmax as softmax,
    )
    from tracegrad.nn.patches import (
        combine_patches as combine_patches,
        extract_patches as extract_patches,
        images2neibs as images2neibs,
        neibs2images as neibs2images,
    )
    from tracegrad.nn.pooling import pool as pool, pool_argmax as pool_argmax
    from tracegrad.nn.precision import (
        compensated_add as compensated_add,
        exponent_histogram as exponent_histogram,
        stochastic_round as stochastic_round,
    )
    from tracegrad.nn.ranking import top_k as top_k
    from tracegrad.nn.recurrent import gru as gru, lstm as lstm, rnn as rnn
    from tracegrad.nn.recurrent_params import init_recurrent as init_recurrent
    from tracegrad.nn.sampling import (
        affine_grid as affine_grid,
        grid_sample as grid_sample,
        spatial_transform as spatial_transform,
    )

_HOMES = {
    "activations": (
        "elu gelu hard_sigmoid leaky_relu log_sigmoid relu safelog sig2 sigmoid silu softplus tanh2 ultra_fast_sigmoid"
    ),
    "attending": "attention",
    "batch_normalization": "batch_norm",
    "binary": "binarize pack_signs packed_matmul shift unpack_signs xnor_matmul",
    "convolution": "conv conv_transpose",
    "detection": "nms roi_pool",
    "filtering": "conv_outer",
    "geometry": "output_dim",
    "local_response": "local_response_norm",
    "lookup": "embedding",
    "losses": "binary_crossentropy categorical_crossentropy one_hot",
    "masks": "dropout",
    "normalization": "layer_norm log_softmax logsumexp softmax",
    "patches": "combine_patches extract_patches images2neibs neibs2images",
    "pooling": "pool pool_argmax",
    "precision": "compensated_add exponent_histogram stochastic_round",
    "ranking": "top_k",
    "recurrent": "gru lstm rnn",
    "recurrent_params": "init_recurrent",
    "sampling": "affine_grid grid_sample spatial_transform",
}
if not TYPE_CHECKING:
    __all__, __getattr__, __dir__ = on_first_use(__name__, _HOMES)
