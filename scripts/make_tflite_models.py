"""Converts the small models of tests/model/tflite_files/ with TensorFlow. Their weights are random.

Run it in an environment of its own, with `tensorflow` installed.
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

FOLDER = Path(__file__).parents[1] / "tests/model/tflite_files"
BIASED = {"bias_initializer": "random_normal"}


def segmenter():
    x = keras.Input((17, 16, 3))
    skip = layers.Cropping2D(((1, 0), (0, 0)))(layers.Conv2D(4, 3, padding="same", activation="relu", **BIASED)(x))
    wide = layers.Conv2D(6, 3, padding="same", dilation_rate=2, activation="relu6")(layers.MaxPool2D()(skip))
    y = layers.DepthwiseConv2D(3, strides=2, padding="same", depth_multiplier=2, **BIASED)(wide)
    y = layers.AveragePooling2D(3, 1, "same")(y)
    y = layers.Concatenate()([layers.Conv2DTranspose(4, 3, 2, padding="same", activation="relu", **BIASED)(y), wide])
    y = layers.UpSampling2D(interpolation="bilinear")(y) + layers.Conv2DTranspose(10, 2, 2)(y)
    return keras.Model(x, layers.Softmax()(layers.Conv2D(3, 1)(layers.Concatenate()([y, skip]))))


def detector():
    x = keras.Input((12, 10, 3))
    y = layers.Conv2D(8, 3, 2, activation="swish", **BIASED)(layers.ZeroPadding2D(1)(x))
    kept, y = ops.split(y, 2, -1)
    y = layers.LeakyReLU(0.1)(layers.Conv2D(4, 3, padding="same", groups=2)(y))
    fine = layers.Concatenate()([kept, y, layers.MaxPool2D(5, 1, "same")(y)])
    coarse = ops.hard_swish(layers.Conv2D(8, 3, (2, 1), padding="same")(fine))
    fine = layers.Concatenate()([layers.UpSampling2D((2, 1))(coarse), fine])
    y = layers.Concatenate(1)([ops.sigmoid(layers.Reshape((-1, 6))(layers.Conv2D(12, 1)(h))) for h in (fine, coarse)])
    return keras.Model(x, [ops.concatenate([y[..., :2] * 2 - 0.5, (y[..., 2:4] * 2) ** 2], -1), y[..., 4:]])


def audio():
    """Dynamic-range quantization leaves weights of under 1,024 elements in float, so three here are larger."""
    x = keras.Input((20, 22))
    y = layers.Conv1D(16, 3, padding="causal", activation="tanh", **BIASED)(x)
    y = layers.MaxPool1D()(layers.Dense(66, activation="relu", **BIASED)(y))
    y = layers.GlobalAveragePooling1D()(layers.DepthwiseConv1D(3)(y))
    return keras.Model(x, layers.Dense(16, activation="softmax", **BIASED)(y))


def operators():
    """One of each that the other models lack."""
    kernel, table, slopes = (keras.random.normal(shape, stddev=0.3) for shape in ((3, 3, 4, 8), (10, 4), (1, 1, 8)))
    spread, old = keras.random.normal((2, 2, 4, 8), stddev=0.3), tf.compat.v1.image

    def model(x):
        a = tf.nn.conv2d(x, kernel, 1, "SAME")
        p, margins = tf.abs(a) + 0.5, [[0, 0], [1, 2], [2, 1], [0, 0]]
        blocks = tf.tanh(tf.space_to_batch(a, [2, 2], [[1, 1], [0, 2]]))
        return [
            *(tf.nn.depth_to_space(a, 2), tf.nn.space_to_depth(a, 2), tf.batch_to_space(blocks, [2, 2], [[0, 1]] * 2)),
            *(tf.pad(a, margins, mode) for mode in ("REFLECT", "SYMMETRIC")),
            tf.pad(a, margins, constant_values=0.5),
            *(tf.exp(a * 0.2), tf.math.log(p), tf.sqrt(p), tf.math.rsqrt(p), a / p, p**1.5, tf.nn.elu(a), tf.floor(a)),
            *(tf.maximum(a, p - 1), tf.math.squared_difference(a, p), tf.nn.gelu(a), tf.where(a > 0.2, a, p)),
            tf.nn.relu(a) + slopes * tf.nn.relu(-a),
            *(tf.nn.log_softmax(a), tf.math.l2_normalize(a, -1), tf.cumsum(a, 2), tf.matmul(a, p, transpose_b=True)),
            *(tf.reduce_sum(a, [1, 2]), tf.reduce_max(a, 3, True), tf.reduce_min(a, 1), tf.reduce_mean(a, 2, True)),
            *(tf.transpose(a, [0, 2, 3, 1]), tf.reverse(a, [2]), tf.tile(a, [1, 2, 1, 1]), tf.split(a, [3, 5], 3)[1]),
            *(a[:, ::-1, 1:5:2, 3], a[:, None, ..., 2:], tf.slice(a, [0, 1, 1, 2], [1, -1, 2, 3])),
            *(tf.gather(a, [3, 1], axis=3), tf.gather(table, tf.argmax(a, 3, tf.int32)), tf.nn.top_k(a, 2)[0]),
            tf.stack(tf.unstack(a, axis=3)[:3], 1),
            *(tf.image.resize(a, [7, 13], method) for method in ("bilinear", "nearest")),
            *(old.resize_bilinear(a, [9, 11], align_corners=corners) for corners in (False, True)),
            *(old.resize_nearest_neighbor(a, [11, 4], align_corners=corners) for corners in (False, True)),
            tf.nn.conv2d_transpose(a, spread, [1, 13, 9, 4], 2, "VALID"),
        ]

    model.input_shape = (None, 6, 4, 4)
    return model


def functions():
    """Those with a kernel of their own in 16 bits."""

    def model(x):
        p = tf.abs(x) + 0.3
        return [
            *(tf.nn.leaky_relu(x, 0.13), tf.reduce_sum(x, 2), tf.image.resize(x, [31, 14])),
            *(tf.sqrt(p), tf.math.rsqrt(p), tf.math.log(p), tf.exp(x), tf.nn.gelu(x), tf.nn.gelu(p - 1, True)),
        ]

    model.input_shape = (None, 9, 7, 8)
    return model


def spectrum():
    def model(x):
        return tf.math.log(tf.abs(tf.signal.stft(x[0], 12, 4, 16)) + 0.1)[None]

    model.input_shape = (None, 40)
    return model


def phases():
    def model(x):
        return tf.math.real(tf.signal.rfft(x))

    model.input_shape = (None, 8)
    return model


def recurrent():
    """Two fused LSTMs, as Keras 2 marks them. The first is time-major, and has a cell that reaches the clip."""

    def lstm(x, time_major):
        # The converter goes by the marks and the signature, and drops the body.
        marks = {"api_implements": f"lstm_{time_major}", "time_major": time_major, "go_backwards": False}

        @tf.function(experimental_attributes=marks)
        def fused(x, h, c, *weights):
            y = tf.tanh(x @ weights[0] + h @ weights[1] + weights[2])[..., :4]
            return h, y, h, c, tf.constant(1.0)

        zeros, drawn = tf.zeros((1, 4)), np.random.default_rng(int(time_major))
        weights = [drawn.normal(0, 0.4, shape).astype(np.float32) for shape in ((x.shape[2], 16), (4, 16), (16,))]
        if time_major:  # the first cell gains 1 a step, or loses 1 if the first input is large
            weights[2][[0, 4, 8, 12]], weights[0][0, 8] = 6, -12
        return fused(x, zeros, zeros, *weights)[1]

    def model(x):
        return lstm(tf.transpose(lstm(tf.transpose(x, [1, 0, 2]), True), [1, 0, 2]), False)

    model.input_shape, model.keeps_functions = (None, 30, 3), True
    return model


FORMS = {
    segmenter: ("float", "fp16", "int8", "16x8", "codes", "free"),
    detector: ("float", "int8", "16x8"),
    audio: ("float", "dynamic", "int8", "unsized"),
    operators: ("float", "int8"),
    functions: ("16x8",),
    spectrum: ("float", "int8"),
    phases: ("float",),
    recurrent: ("float", "int8"),
}


def convert(model, form):
    """`codes` is int8 that takes uint8 and gives int8, `free` int8 with a free batch, `unsized` float of any length."""
    shape = model.input_shape[1:]
    spec = tf.TensorSpec({"free": (None, *shape), "unsized": (1, None, *shape[1:])}.get(form, (1, *shape)), name="x")
    function = tf.function(lambda x: model(x)).get_concrete_function(spec)
    if hasattr(model, "keeps_functions"):
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    else:
        converter = tf.lite.TFLiteConverter.from_concrete_functions([convert_variables_to_constants_v2(function)])
    if form not in ("float", "unsized"):
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if form == "fp16":
        converter.target_spec.supported_types = [tf.float16]
    if form in ("int8", "16x8", "codes", "free"):
        samples = np.random.default_rng(0).standard_normal((16, 1, *shape)).astype(np.float32)
        converter.representative_dataset = lambda: ([sample] for sample in samples)
    if form == "codes":
        converter.inference_input_type, converter.inference_output_type = tf.uint8, tf.int8
    if form == "16x8":
        wide = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        converter.target_spec.supported_ops = [wide, tf.lite.OpsSet.TFLITE_BUILTINS]
    return converter.convert()


if __name__ == "__main__":
    for make, forms in FORMS.items():
        keras.utils.set_random_seed(0)
        made = make()
        for name in forms:
            (FOLDER / f"{make.__name__}_{name}.tflite").write_bytes(convert(made, name))
