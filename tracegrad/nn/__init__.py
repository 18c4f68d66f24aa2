"""Building blocks of neural networks. Each works on traced values, and on plain arrays outside a trace."""

# ruff: noqa: F401
from typing import TYPE_CHECKING

from tracegrad.lazy import on_first_use

if TYPE_CHECKING:
    from tracegrad.nn.activations import (
        elu,
        gelu,
        hard_sigmoid,
        leaky_relu,
        log_sigmoid,
        relu,
        safelog,
        sig2,
        sigmoid,
        silu,
        softplus,
        tanh2,
        ultra_fast_sigmoid,
    )
    from tracegrad.nn.attending import attention
    from tracegrad.nn.batch_normalization import batch_norm
    from tracegrad.nn.binary import binarize, pack_signs, packed_matmul, shift, unpack_signs, xnor_matmul
    from tracegrad.nn.convolution import conv, conv_transpose
    from tracegrad.nn.detection import nms, roi_pool
    from tracegrad.nn.filtering import conv_outer
    from tracegrad.nn.geometry import output_dim
    from tracegrad.nn.local_response import local_response_norm
    from tracegrad.nn.lookup import embedding
    from tracegrad.nn.losses import binary_crossentropy, categorical_crossentropy, one_hot
    from tracegrad.nn.masks import dropout
    from tracegrad.nn.normalization import layer_norm, log_softmax, logsumexp, softmax
    from tracegrad.nn.patches import combine_patches, extract_patches, images2neibs, neibs2images
    from tracegrad.nn.pooling import pool, pool_argmax
    from tracegrad.nn.precision import compensated_add, exponent_histogram, stochastic_round
    from tracegrad.nn.ranking import top_k
    from tracegrad.nn.recurrent import gru, lstm, rnn
    from tracegrad.nn.recurrent_params import init_recurrent
    from tracegrad.nn.sampling import affine_grid, grid_sample, spatial_transform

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
__all__, __getattr__, __dir__ = on_first_use(__name__, _HOMES)
