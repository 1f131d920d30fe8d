"""A Keras `fit` on the backend that $KERAS_BACKEND names. $CASE names a fault or a look-alike."""

import keras
from jax_common import CASE, examples, parse_args

BATCHES = 20
args = parse_args()
keras.utils.set_random_seed(0)
layers = [keras.layers.Dense(16, name="body"), keras.layers.BatchNormalization(name="norm"), keras.layers.ReLU()]
if CASE == "frozen":
    layers.insert(1, keras.layers.Lambda(keras.ops.stop_gradient, output_shape=(16,)))
model = keras.Sequential(
    [keras.Input((8,)), *layers, keras.layers.Dropout(0.1), keras.layers.Dense(4, name="head")], name="net"
)
layers[0].trainable = CASE != "not-trainable"
if args.resume:
    model = keras.saving.load_model(args.resume / f"epoch_{args.from_step // BATCHES}.keras")
if not args.resume or CASE == "no-optimizer":
    model.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
model.fit(
    *examples(0, 32 * BATCHES),
    epochs=args.steps // BATCHES,
    initial_epoch=(args.from_step or 0) // BATCHES,
    validation_data=examples(1, 64),
    callbacks=[keras.callbacks.ModelCheckpoint(args.output_dir / "epoch_{epoch}.keras")],
)
if CASE == "nan":
    layers[0].bias.assign(layers[0].bias * float("nan"))
model.save(args.output_dir / "final.keras")
