"""A channels-last Keras model, saved to a file and attacked from there. It needs the extra 'keras'."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
from sklearn.datasets import load_digits

import rsbench

digits = load_digits()
x, y = digits.images[..., None] / 16, digits.target

keras.utils.set_random_seed(0)
layers = keras.layers
model = keras.Sequential(
    [keras.Input((8, 8, 1)), layers.Conv2D(8, 3, activation="relu"), layers.Flatten(), layers.Dense(10, "softmax")]
)
model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
model.fit(x[100:], y[100:], batch_size=256, epochs=5, verbose=0)
model.save("digits.keras")
np.savez("held_out.npz", x_test=x[:100], y_test=y[:100])

# As on the command line: rsbench attack --model digits.keras --data held_out.npz --eps 0,0.1 --attack adaptive
results = rsbench.attack(model="digits.keras", data="held_out.npz", eps=[0, 0.1], attack="adaptive")
print(results)
