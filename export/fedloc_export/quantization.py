"""Full int8 quantization for TensorFlow Lite Micro, calibrated on synthetic scans."""

from dataclasses import dataclass

import numpy as np

from fedloc.arrays import Array
from fedloc.model.model import Model
from fedloc.model.network import INPUT, Layer
from fedloc.model.schema import CELL_TABLE
from fedloc.radio_map.synthetic_scans import SyntheticScans
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc_export.graph import Graph, Tensor

_INT8_MIN = -128
_INT8_MAX = 127
_INT8_STEP_COUNT = 255
_MAX_QUANTIZED_BIAS = 2**30
_ACTIVATION_SCALE = 1 / 256
"""The scale that TFLite prescribes for a softmax output. Hidden layers are normalized to share it,
because concatenation cannot rescale."""
_CALIBRATION_SCAN_COUNT = 2000
_MAX_ATTENUATION_DB = 14
_MAX_INPUT_DBM = -30
_INPUT_HEADROOM_DB = 5
_AVERAGED_LOGIT_RANGE = 10.0
"""How far below the maximum a grid cell's logit still affects the averaged position."""
_ARGMAX_LOGIT_RANGE = 2.0
"""The same for the other heads, where only the largest logit is used."""
_RANGE_MARGIN_FRACTION = 0.1
_CLIP_CANDIDATE_COUNT = 10
_CLIP_CANDIDATE_RATIO = 1.25


@dataclass(frozen=True, eq=False)
class QuantizedModel:
    graph: Graph
    """Its outputs are the heads, before any softmax."""
    input_table: Array
    """The int8 input for each RSSI, indexed by dB above `UNDETECTED_DBM`."""


def quantize_model(model: Model) -> QuantizedModel:
    """Return the network of `model` with int8 weights and activations, and its input table."""
    metadata = model.metadata
    network = metadata.network
    feature_table = metadata.features.table
    float_activations = network.forward(model.weights, _generate_calibration_features(model))
    peak_dbm = max(ap.effective_peak_dbm for ap in metadata.schema.aps)
    max_input_dbm = min(peak_dbm + _INPUT_HEADROOM_DB, _MAX_INPUT_DBM)
    # The float network's value that corresponds to the upper end of each tensor's int8 range.
    range_maxima = {INPUT: float(feature_table[max_input_dbm - UNDETECTED_DBM])}
    graph = Graph()
    tensors = {INPUT: _set_quantization(graph.add_input("features", network.input_count, "int8"))}
    consumed_names = {name for layer in network.layers for name in layer.inputs}
    matrices = network.get_matrices(model.weights)

    for layer in network.layers:
        matrix = matrices[layer.name]
        if layer.activation == "softmax":
            matrix = matrix - matrix.mean(axis=1, keepdims=True)  # changes no probability
        input_maxima = np.concatenate(
            [np.full(network.widths[name], range_maxima[name]) for name in layer.inputs]
        )
        kernel = (matrix[:-1] * input_maxima[:, None]).T
        bias = matrix[-1].astype(float)
        inputs = _set_quantization(graph.concatenate([tensors[name] for name in layer.inputs]))
        if layer.activation == "relu":
            maximum = _choose_clip_value(float_activations[layer.name])
            range_maxima[layer.name] = maximum
            output = _add_int8_dense(graph, inputs, kernel / maximum, bias / maximum, relu=True)
            tensors[layer.name] = _set_quantization(output)
        else:
            range_maxima[layer.name] = 1.0
            float_inputs = np.hstack([float_activations[name] for name in layer.inputs])
            logits = float_inputs @ matrix[:-1] + matrix[-1]
            scale, zero_point = _choose_head_quantization(layer, logits)
            output = _add_int8_dense(graph, inputs, kernel, bias, relu=False)
            graph.add_output(layer.name, _set_quantization(output, scale, zero_point))
            if layer.name in consumed_names:
                tensors[layer.name] = _set_quantization(graph.softmax(output))

    input_steps = np.rint(feature_table / range_maxima[INPUT] / _ACTIVATION_SCALE)
    return QuantizedModel(graph, np.minimum(input_steps + _INT8_MIN, _INT8_MAX).astype(np.int8))


def _generate_calibration_features(model: Model) -> Array:
    """Return the features (scans, APs) of synthetic scans, each attenuated by a random amount.

    Synthetic scans lie near APs, but rounding matters most for scans that are far from every AP.
    """
    rng = np.random.default_rng(0)
    dbm = SyntheticScans(model).generate(rng, _CALIBRATION_SCAN_COUNT)
    attenuation_db = rng.integers(_MAX_ATTENUATION_DB, size=(len(dbm), 1))
    table_indexes = np.where(dbm < 0, (dbm - UNDETECTED_DBM - attenuation_db).clip(0), 0)
    features: Array = model.metadata.features.table[table_indexes.astype(np.intp)]
    return features


def _set_quantization(
    tensor: Tensor, scale: float = _ACTIVATION_SCALE, zero_point: int = _INT8_MIN
) -> Tensor:
    """Set the quantization parameters of `tensor`, and return it. The defaults cover [0, 1)."""
    tensor.scales = np.array([scale])
    tensor.zero_point = zero_point
    return tensor


def _add_int8_dense(graph: Graph, inputs: Tensor, kernel: Array, bias: Array, relu: bool) -> Tensor:
    """Quantize `kernel` (units, inputs) and `bias` (units,), and append the layer to `graph`.

    The kernel has a single scale: every TFLM port supports that, and it costs no flash per unit.
    """
    kernel_scale = max(
        float(np.abs(kernel).max()) / _INT8_MAX,
        float(np.abs(bias).max()) / _ACTIVATION_SCALE / _MAX_QUANTIZED_BIAS,
        1e-9,
    )
    kernel_tensor = graph.add_constant(np.rint(kernel / kernel_scale), "int8")
    _set_quantization(kernel_tensor, kernel_scale, 0)
    bias_tensor = graph.add_constant(np.rint(bias / (kernel_scale * _ACTIVATION_SCALE)), "int32")
    _set_quantization(bias_tensor, float(np.float32(kernel_scale)) * _ACTIVATION_SCALE, 0)
    return graph.add_dense_layer(inputs, kernel_tensor, bias_tensor, relu)


def _choose_clip_value(activations: Array) -> float:
    """Return the range maximum with the least rounding and clipping error.

    `activations` has the shape (scans, units). Each scan's error is relative to its squared norm.
    """
    squared_norms = np.square(activations).sum(axis=1) + 1e-9

    def compute_error(maximum: float) -> float:
        step = maximum * _ACTIVATION_SCALE
        dequantized = np.minimum(np.rint(activations / step), _INT8_STEP_COUNT) * step
        return float((np.square(dequantized - activations).sum(axis=1) / squared_norms).mean())

    max_activation = max(float(activations.max()), 1e-3)
    candidates = [
        max_activation / _CLIP_CANDIDATE_RATIO**exponent
        for exponent in range(_CLIP_CANDIDATE_COUNT)
    ]
    return min(candidates, key=compute_error)


def _choose_head_quantization(layer: Layer, outputs: Array) -> tuple[float, int]:
    """Return the scale and zero point for a head's `outputs` (scans, units), before any softmax.

    The range excludes logits that are far below the maximum of every scan.
    """
    low = float(outputs.min())
    high = float(outputs.max())
    if layer.activation == "softmax":
        logit_range = _AVERAGED_LOGIT_RANGE if layer.name == CELL_TABLE else _ARGMAX_LOGIT_RANGE
        low = max(low, float(outputs.max(axis=1).min()) - logit_range)
    margin = _RANGE_MARGIN_FRACTION * (high - low) + 1e-3
    low = min(low - margin, 0)
    high = max(high + margin, 0)
    scale = (high - low) / _INT8_STEP_COUNT
    return scale, round(_INT8_MIN - low / scale)
