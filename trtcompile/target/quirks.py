"""What TensorRT gets wrong, cannot do, or does slowly. docs/quirks.md is made from these records.

Code asks `Target.has(quirk)` before it takes a workaround.
"""

import enum
from dataclasses import dataclass
from typing import Literal

from trtcompile.target.selection import RTX, STANDARD, Capability, Library

_BOTH = (RTX, STANDARD)


@dataclass(frozen=True)
class Record:
    kind: Literal["bug", "limit", "speed"]
    symptom: str
    workaround: str
    #: The libraries that get the workaround.
    libraries: tuple[str, ...] = _BOTH
    seen_in: str = f"{RTX} 1.6"
    #: Releases known to be free of it, as (library, major, minor). Any other may have it.
    fixed_in: tuple[tuple[str, int, int], ...] = ()
    oldest_gpu: Capability = (0, 0)
    #: For a bug, the test under tests/ that fails on a GPU without the workaround.
    reproducer: str = ""
    #: Set if that test passes even so: why the workaround stays.
    unreproduced: str = ""


def _speed(symptom: str, workaround: str) -> Record:
    """What pays on one library is unmeasured on the other, so that one does not get it."""
    return Record("speed", symptom, workaround, libraries=(RTX,))


class Quirk(enum.Enum):
    TF32_ROUNDING = Record(
        "bug",
        "Rounds float32 factors to TF32, even with the builder's TF32 flag off",
        "Splits each factor in two, and adds three matmuls or convolves three times the channels",
        libraries=(RTX,),
        reproducer="converters/test_linear.py::test_float32_is_not_rounded_to_tf32",
    )
    FLOAT16_ACCUMULATION = Record(
        "bug",
        "Accumulates a float16 matmul in float16",
        "Casts both operands to float32 and the result back, which selects float32 accumulation",
        reproducer="converters/test_linear.py::test_half_sums_accumulate_in_float32",
    )
    FLOAT16_CONVOLUTION_SUMS = Record(
        "bug",
        "Accumulates a float16 convolution in float16",
        "Divides a sum of more than 4,096 terms among groups, and adds those in float32",
        reproducer="converters/test_convolution.py::test_a_long_float16_sum",
    )
    UNWRITTEN_OUTPUT = Record(
        "bug",
        "Leaves an output unwritten if another layer computes the same values",
        "Gives each output an identity layer",
        reproducer="converters/test_linear.py::test_an_output_that_is_computed_twice_is_written",
        unreproduced="It passes on an H100 without the workaround, which costs nothing and stays",
    )
    MULTI_AXIS_REDUCTION = Record(
        "bug",
        "Miscompiles a reduction over several axes that follows one over a short axis",
        "Reduces one axis at a time",
        reproducer="converters/test_reduction.py::test_a_total_after_a_short_reduction",
    )
    FUSED_OPERAND_RACE = Record(
        "bug",
        "Starts a matmul or convolution while the kernel before it runs, and reads the other "
        "operands of fused pointwise ops without waiting",
        "Copies the operands of a pointwise op that joins two such layers, unless a kernel must "
        "run between them",
        oldest_gpu=(9, 0),
        reproducer="network/test_races.py::test_no_call_sees_the_one_before",
    )
    INPUT_RACE = Record(
        "bug",
        "Reads an engine's input while another library's kernel still writes it",
        "Puts a memset before each enqueue",
        oldest_gpu=(9, 0),
        reproducer="network/test_races.py::test_no_input_is_read_while_it_is_written",
    )
    SHAPE_TENSOR_USE_AFTER_FREE = Record(
        "bug",
        "Copies a shape tensor to device memory that it soon frees, where a CUDA graph goes on "
        "writing",
        "Passes an int as the length of an empty tensor, and captures no plan with a shape tensor",
        reproducer="runtime/test_graphs.py::test_graphs_leave_other_engines_intact",
    )
    CONTEXT_LEAK = Record(
        "bug",
        "Leaks host memory in an execution context at each change of shape",
        "Replaces the context after 512 changes",
        reproducer="runtime/test_graphs.py::test_changing_shapes_does_not_leak",
    )
    FUSED_DECONVOLUTION = Record(
        "bug",
        "Fuses a transposed convolution into a kernel that it cannot run at some dynamic sizes",
        "Puts a copy after the layer",
        reproducer="converters/test_convolution.py::test_transposed",
    )
    ONE_PIXEL_KERNEL = Record(
        "bug",
        "Reuses for larger images a convolution kernel that it specialized for a one-pixel result",
        "Computes a pixel more on each axis that can shrink to one, and crops",
        reproducer="converters/test_convolution.py::test_one_pixel_does_not_spoil_later_calls",
    )
    MERGED_AVERAGE_POOLS = Record(
        "bug",
        "Merges two average pools that differ only in whether they count padding",
        "Always counts the padding, and rescales",
        reproducer="converters/test_pooling.py::test_sliding",
    )
    LINEAR_RESIZE = Record(
        "bug",
        "Gives wrong results in linear resizing",
        "Interpolates with gathers",
        reproducer="converters/test_resize.py::test_linear_and_cubic",
    )
    UNIT_AXIS_TRANSPOSE = Record(
        "bug",
        "Crashes in the builder if a transpose of an axis of size 1 lies between a matmul and a "
        "pointwise op, as `einsum` leaves it",
        "Reshapes where a transpose would move only axes of size 1",
        reproducer="converters/test_linear.py::test_a_scaled_einsum",
    )
    LARGE_BATCHED_MATMUL = Record(
        "bug",
        "Builds a matmul of more than 65,535 pairs of matrices, and then has no kernel for it",
        "Multiplies the batch in chunks",
        reproducer="converters/test_linear.py::test_a_batch_beyond_the_limit_of_a_grid",
    )
    SPLIT_K_AFTER_MATMUL = Record(
        "bug",
        "Miscompiles the split-K matmul of XGLM's feed-forward block, if its rows vary",
        "With varying rows, keeps a matmul whole if only an activation parts it from the last one",
        reproducer="converters/test_linear.py::test_the_long_product_of_xglm",
    )
    ODD_HEAD_SIZE = Record(
        "bug",
        "Fuses half-precision attention into a wrong kernel if the head size is no multiple of 8",
        "Puts a fusion barrier after the softmax",
        reproducer="converters/test_attention.py::test_a_head_size_that_is_no_multiple_of_8",
        unreproduced="On an H200, heads of 13 and 20 are right without the workaround, which stays "
        "since not every size and mask was tried",
    )
    SOFTMAX_OF_ONE = Record(
        "bug",
        "Sums a softmax of one element over the axis that the next op broadcasts it along",
        "Computes `x - x + 1` instead",
        reproducer="converters/test_attention.py::test_one_query_and_one_key",
    )
    ONE_CAUSAL_QUERY = Record(
        "bug",
        "Masks all but the first of a batch wrongly in causal attention, where a profile fixes one "
        "query and a range holds it too",
        "Puts a fusion barrier before the mask",
        reproducer="converters/test_attention.py::test_a_batch_of_single_causal_queries",
    )
    SHORT_PADDING_MASK = Record(
        "bug",
        "Fails to build half-precision attention layers that share a mask of one row, if a profile "
        "fixes the batch and its keys vary up to 32",
        "Compares that mask with 0 first",
        reproducer="converters/test_attention.py::test_layers_share_a_short_padding_mask",
    )
    THIN_BATCHED_MATMUL = Record(
        "bug",
        "Reads past a number that it fuses into a batched matmul whose varying rows are one",
        "Puts a fusion barrier before a broadcast, or an activation with constants, that follows",
        reproducer="converters/test_linear.py::test_a_batch_of_vectors_that_is_scaled",
    )
    ODD_WIDTH_BIAS = Record(
        "bug",
        "Miscompiles a layer norm after a half-precision matmul with a float32 bias, if the width "
        "is odd",
        "Adds the bias in half precision, unless the width is a multiple of 8",
        reproducer="converters/test_linear.py::test_a_layer_norm_after_an_odd_width",
    )
    TRANSPOSE_AFTER_ATTENTION = Record(
        "bug",
        "Mixes up the samples of a varying batch where half-precision attention, two matmuls with "
        "a residual and a norm between them, and a transpose to channels first follow each other, "
        "as in SegFormer",
        "Puts a fusion barrier before such a transpose",
        reproducer="converters/test_attention.py::test_channels_first_after_attention",
    )
    SQUARED_MATRIX = Record(
        "bug",
        "Gives a wrong product of a matrix with itself",
        "Copies the second operand",
        reproducer="converters/test_linear.py::test_a_matrix_times_itself",
    )
    FUSED_QUANTIZATION = Record(
        "bug",
        "Miscompiles an int8 matmul whose scaled result is quantized for the next one",
        "Clips the values first, which changes none of the results",
        reproducer="lowering/test_checkpoints.py::test_pt2e_linear_layers_multiply_in_int8",
    )
    WIDENED_OUTPUT = Record(
        "bug",
        "Writes garbage where a batched matmul's kernel ends by rounding to half precision and "
        "widening again",
        "Puts an activation that changes nothing before such an output",
        reproducer="converters/test_linear.py::test_a_scaled_product_that_is_widened",
    )
    GROUPED_DECONVOLUTION = Record(
        "bug",
        "Crashes when it runs, at dynamic sizes, a grouped transposed convolution with many output "
        "channels in a group",
        "Gives each group a layer of its own, if it has more than eight output channels",
        reproducer="converters/test_convolution.py::test_transposed_with_wide_groups",
    )
    GROUPS_OF_SMALL_IMAGES = Record(
        "bug",
        "Specializes wrong kernels for a grouped convolution whose image can shrink to one pixel, "
        "or to less than its dilated kernel",
        "Gives each group a layer of its own, unless the convolution is depthwise",
        reproducer="converters/test_convolution.py::test_groups_of_a_narrow_image",
    )
    STRIDED_DILATED_CONVOLUTION = Record(
        "bug",
        "Its release notes list a convolution with both stride and dilation as a known issue",
        "Convolves with stride 1, and slices",
        reproducer="converters/test_convolution.py::test_stride_with_dilation",
        unreproduced="It passes on an H100 without the workaround, which stays for other GPUs",
    )

    STRIDED_DILATED_DECONVOLUTION = Record(
        "limit",
        "Cannot build a transposed convolution with both stride and dilation",
        "Puts zeros between the kernel's taps",
    )
    BFLOAT16_DECONVOLUTION = Record(
        "limit", "Cannot build a bfloat16 transposed convolution", "Computes it in float32"
    )
    ATTENTION_ACCUMULATION = Record(
        "limit",
        "Its attention layer cannot be told to accumulate in float32",
        "Emits matmul, softmax and matmul, which the builder fuses",
    )
    CHANNELS_FIRST_GROUP_NORM = Record(
        "limit",
        "Can lack a Hopper kernel for its normalization layer, unless a convolution precedes it",
        "Takes two means for a group norm, unless the engine has a convolution before it",
    )
    REFITTABLE_BYTES = Record(
        "limit",
        "Cannot build a refittable engine with int8 or fp8 constants",
        "Passes them as float16, which the builder turns back into fp8, but not into int8",
    )
    SCALAR_LOGIC = Record(
        "limit",
        "Cannot build `mask | True`, `mask & False` or `where(mask, True, True)` at fixed shapes",
        "Expands the constant to the shape of the mask",
    )
    SHORT_GATED_CHAIN = Record(
        "limit",
        "Never finishes building three steps of a GRU or LSTM with one row of 3 to 6 features",
        "Fills the state up to 8 features for its matmul",
    )
    BYTE_ARITHMETIC = Record(
        "limit", "Can do little with 8-bit integers", "Computes in int32, and wraps around"
    )
    DROPPED_NANS = Record(
        "limit",
        "Maxima, minima, max pools, float32 clips and hard sigmoids may drop a NaN",
        "Compares and selects instead, or puts the NaN back",
    )
    TOPK_ORDER = Record(
        "limit",
        "Top-k promises no order among equal elements",
        "Finds argmax by comparing, and orders a stable sort's indices with a second top-k",
    )
    BACKGROUND_SPECIALIZATION = Record(
        "limit",
        "Specializes kernels in the background, so a CUDA graph could keep the generic ones",
        "Specializes during the call, or never",
        libraries=(RTX,),
    )
    DEFAULT_STREAM_SYNCHRONIZATION = Record(
        "limit",
        "Synchronizes the device when it is given the default stream",
        "Enqueues on a private stream, ordered by events",
    )
    BLOCKING_AUX_STREAMS = Record(
        "limit",
        "Forks work to blocking streams, whose capture fails other threads on the default stream",
        "Gives each context non-blocking streams",
    )
    METADATA_IN_PLANS = Record(
        "limit", "Copies layer metadata into every plan", "Leaves out source paths unless asked"
    )
    LOGGED_ERRORS = Record(
        "limit", "Reports many errors only to its logger", "Turns logged errors into exceptions"
    )

    SLOW_RANGED_PROFILES = _speed(
        "Gives a profile with a range the kernels of an older GPU",
        "Adds a profile of one shape at each optimum",
    )
    SLOW_ONE_ROW_MATMUL = _speed(
        "Its matmul kernels are slow for one row",
        "Multiplies and reduces instead, in each profile that has one row",
    )
    INLINED_PRODUCERS = _speed(
        "Inlines the ops before a reduction, and reruns them for each of its outputs",
        "Puts a fusion barrier before a long one-row matmul",
    )
    RELOADED_OPERAND = _speed(
        "A reduction loads its row again for each output, which slows the reading of the weights",
        "Reduces two or four groups of a large matrix's rows apart, which then share one kernel",
    )
    NO_SPLIT_K = _speed(
        "Leaves most of the GPU idle on a long matmul with few outputs", "Emits split-K itself"
    )
    UNFUSED_HALF_BIAS = _speed(
        "Moves a half-precision bias out of its matmul, into a kernel for each slice of the result",
        "Adds the bias in float32, if the rows are fixed or the projections joined",
    )
    WEIGHTS_PER_PROFILE = _speed(
        "Stores weights again for each profile of a matmul above rank 2, of matmuls that share an "
        "input, and of an 8-bit matmul beside a one-row profile or an embedding",
        "Flattens to rank 2, joins the projections, and swaps the 8-bit matmul's operands",
    )
    FOLDED_FP8_WEIGHTS = Record(
        "limit",
        "Stores fp8 weights dequantized, unless their matmul's input is fp8 too",
        "Writes half-precision rows as sums of fp8 rows, or makes the scale depend on the input",
    )
    SLOW_INT4_MATMUL = _speed(
        "Takes several times as long for many rows with int4 weights as with float16 ones",
        "Dequantizes into scratch memory first, in profiles whose optimum has 256 rows or more",
    )
    SLOW_BOOLEAN_MASKS = _speed(
        "Skips the masked blocks of attention only if a comparison's result is added to the scores",
        "Compares a boolean mask with 0, and turns that into 0 and minus infinity",
    )
    SLOW_SHARED_HEADS = _speed(
        "Reads or copies a shared head of keys once for each query head",
        "Makes those heads the rows of one matmul, unless the mask is large, or a single query "
        "has too few heads to fill the GPU",
    )
    SLOW_FUSED_ERF = _speed(
        "A matmul takes twice as long with the error function fused into it",
        "Computes a half-precision GELU from tanh of a polynomial, to within 0.00003",
    )
    SLOW_STRIDED_REDUCTIONS = _speed(
        "Its reductions are slow over the pixels of an image that has its channels last",
        "Takes its own layers for large group norms and means, and flattens layer norms",
    )
    SLOW_ONE_PIXEL_CONVOLUTION = _speed(
        "Takes several times as long to convolve one pixel as to multiply one row",
        "Emits a linear layer for a kernel that covers the whole image",
    )
    SLOW_RAGGED_ROWS = _speed(
        "Gives a matmul of a few hundred rows an older GPU's kernel, unless they fill its tiles",
        "Pads the rows, in a profile that fixes them",
    )
    SLOW_STEM = _speed(
        "Is slow on a strided convolution of up to four channels",
        "Turns blocks of pixels into channels (space to depth)",
    )
    SLOW_NAN_SAFE_POOL = _speed(
        "Needs a second pooling layer to keep the NaNs of a max pool",
        "Compares slices for windows of up to nine pixels",
    )

    def affects(self, library: Library, gpu: Capability | None = None) -> bool:
        """Without `gpu`: whether it does so on any."""
        record: Record = self.value
        return (
            library.name in record.libraries
            and (library.name, *library.release[:2]) not in record.fixed_in
            and (gpu is None or gpu >= record.oldest_gpu)
        )
