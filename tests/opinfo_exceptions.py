"""The OpInfo entries that do not run wholly in one engine, or need care, with the reasons.

The tables of outcomes are two-sided: a listed entry that runs wholly in an engine fails its test.
"""

from fnmatch import fnmatchcase

import torch


class Table:
    """Entries by reason, as names or shell patterns."""

    def __init__(self, entries_by_reason):
        self.by_reason = entries_by_reason
        self._patterns = " ".join(entries_by_reason.values()).split()

    def __contains__(self, name):
        return any(fnmatchcase(name, pattern) for pattern in self._patterns)


def before(release, names):
    return names if torch.__version__ < release else ""


def since(release, names):
    return "" if before(release, names) else names


_RANDOM = {
    "it is random": """
        bernoulli cauchy exponential geometric log_normal multinomial normal normal.* rand* uniform
        pca_lowrank svd_lowrank F.dropout F.dropout3d F.feature_alpha_dropout.with_train
        F.fractional_max_pool* F.multi_head_attention_forward F.rrelu""",
}
_SOMETIMES_RANDOM = "F.alpha_dropout F.dropout2d F.scaled_dot_product_attention"
#: These get one sample to an engine, so that both sides draw the same numbers.
RANDOM = Table(_RANDOM | {"later samples are random": _SOMETIMES_RANDOM})

FALLS_BACK = Table(
    _RANDOM
    | {
        "TensorRT lacks the result's type": """
            cdouble cfloat chalf complex double fft.*fft fft.*fft2 fft.*fftn float_power hash_tensor
            log_softmax.with_dtype polar short softmax.with_dtype stft to to_sparse
            view_as_complex F.softmin.with_dtype""",
        "a size depends on tensor data": """
            argwhere bincount item masked_select nonzero repeat_interleave unique*""",
        "it factorizes a matrix, at least in some samples": """
            cholesky* geqrf logdet lu lu_* matrix_exp norm.nuc ormqr pinverse qr svd
            triangular_solve linalg.cholesky* linalg.cond linalg.det linalg.eig* linalg.inv*
            linalg.householder_product linalg.ldl_* linalg.lu* linalg.matrix_* linalg.norm*
            linalg.pinv* linalg.polar linalg.qr linalg.slogdet linalg.solve* linalg.svd*
            linalg.tensor*""",
        "TensorRT lacks this special function": """
            digamma erfinv i0 igamma* lgamma mvlgamma.* polygamma.* special.*bessel_*
            special.*_polynomial_* special.airy_ai special.erfcx special.i0e special.i1*
            special.log_ndtr special.ndtri special.polygamma.* special.zeta""",
        "it reads the bits of a float": "frexp nextafter",
        "a floating-point remainder is exact only for a constant divisor": """
            __rmod__ div.floor_rounding floor_divide fmod remainder""",
        "it loops for as long as the data asks": "gcd lcm",
        "eager computes it in float64": "linspace.tensor_overload logspace.tensor_overload",
        "it depends on strides or storage": "as_strided* resize_ resize_as_",
        "it writes to its weights or statistics": "F.embedding_bag F.instance_norm",
        "it returns statistics that only training needs": "native_batch_norm native_group_norm",
        "a sample sorts more than 3,840 elements": "msort",
        "it has no converter, nor a decomposition into ops that have": """
            _segment_reduce.* _unsafe_masked_index* addbmm angle bucketize masked.median
            median mode nanmedian nonzero_static searchsorted
            nanquantile quantile
            isin torch.ops.aten.*_for_cpu F.linear_cross_entropy.chunked*""",
        "torch has a sample that takes its range from the data": since("2.14", "histc"),
        "torch has no decomposition for it": before("2.14", "max_pool2d_with_indices_backward"),
    }
)

STATIC_FALLS_BACK = Table({"a sample writes to its weights": "F.embedding"})

INTEGERS_FALL_BACK = Table({"an integer power needs a constant exponent": "__rpow__ pow"})

DYNAMIC_FALLS_BACK = Table(
    {
        "the first sample with axes that may vary is random": "F.alpha_dropout "
        + since("2.14", "F.scaled_dot_product_attention"),
        "the ranges reach the kernel's own axes": "F.conv[123]d F.conv_transpose*",
        "at some size in the ranges, the result's shape is not the traced one": """
            __getitem__ diff dsplit hsplit squeeze squeeze.multiple squeeze_copy vsplit
            F.max_pool2d""",
        "its decomposition needs fixed sizes": "combinations unsafe_chunk F.pdist",
        "on a GPU, torch rewrites it to an op without a converter": before(
            "2.14", "_batch_norm_with_update" if torch.cuda.is_available() else ""
        ),
    }
)

NO_RANGES = Table(
    {
        "the samples' other arguments, or the trace, fix their sizes": """
            broadcast_to gradient index_fill index_select kron linalg.multi_dot native_layer_norm
            put split.list_args split_with_sizes* take_along_dim unbind*
            F.layer_norm F.max_pool1d F.rms_norm""",
        "each size needs a trace of its own": "chunk",
        "torch.export cannot trace it with dynamic axes": "F.cross_entropy",
        "torch 2.11 cannot make it functional with dynamic axes": "resize_as_",
    }
)

NEVER_SIZE_ONE = Table(
    {
        "at width 1, eager on the CPU repeats the first row": "_upsample_bilinear2d_aa",
        "with one value to a channel, eager magnifies its own rounding": """
            _batch_norm_with_update native_batch_norm""",
    }
)

CONSTANT = Table(
    {
        "it takes no tensor, so it is computed while compiling": """
            arange broadcast_shapes empty empty_permuted empty_strided eye full linspace logspace
            ones scalar_tensor signal.windows.* tril_indices triu_indices zeros""",
    }
)

NOT_EXPORTED = Table(
    {
        "torch.export cannot trace a sample, which reads tensor data": """
            allclose corrcoef cov equal linalg.lstsq* narrow nanquantile quantile
            tensor_split F.ctc_loss F.gaussian_nll_loss F.one_hot""",
        "torch.export cannot trace it": before("2.14", "combinations"),
        "no sample is dense and runs on a CPU": "jiterator_* sparse.*",
    }
)

OUTCOMES = (FALLS_BACK, STATIC_FALLS_BACK, INTEGERS_FALL_BACK, DYNAMIC_FALLS_BACK)
OUTCOMES += (NO_RANGES, CONSTANT, NOT_EXPORTED)

UNINITIALIZED = Table({"its values are arbitrary": "empty* new_empty*"})

TIES = Table({"any index of equal values is right": "kthvalue median mode nanmedian topk"})

SIGNS = Table({"the signs of vectors, and the basis of a null space, are arbitrary": "pca_lowrank"})
