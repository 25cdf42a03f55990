"""What ordinary scripts do with a model, here and in Keras."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import ggnet as gg

X = np.random.default_rng(0).normal(size=(9, 4)).astype("float32")
FRAME, LABELS = pd.DataFrame(X, columns=list("abcd")), pd.Series(np.arange(9) % 3)


def trained(K, layers, loss, x, y=None):
    model = K.Sequential([K.Input((4,)), *layers])
    model.set_weights(
        [np.cos(np.arange(w.size)).reshape(w.shape) if w.dtype.kind == "f" else w for w in model.get_weights()]
    )
    model.compile("sgd", loss)
    model.fit(x, y, batch_size=4, epochs=2, shuffle=False, verbose=0)
    return model


def with_a_table_of_integers(K):
    class Shuffled(K.Layer):
        def build(self, shape):
            self.table = self.add_weight(shape=(4,))
            self.places = K.Variable(np.array([[2, 0], [3, 3]]), dtype="int32", trainable=False)

        def call(self, x):
            return x * K.ops.take(self.table, K.ops.reshape(self.places, (-1,)))

    return [trained(K, [Shuffled()], "mse", X, X).predict(X, verbose=0)]


def with_a_count_of_batches(K):
    class Counting(K.Layer):
        def build(self, shape):
            self.count = self.add_weight(shape=(), dtype="int32", trainable=False)

        def call(self, x, training=False):
            if training:
                self.count.assign_add(1)
            return x * K.ops.cast(self.count // 2, "float32")

    model = trained(K, [Counting()], "mse", X, X)
    return [model.predict(X, verbose=0), *model.get_weights()]


def with_a_sparse_matrix(K):
    matrix = scipy.sparse.csr_matrix(X.clip(0))
    return [trained(K, [K.layers.Dense(1)], "mse", matrix, X[:, 0]).predict(matrix, verbose=0)]


def with_a_softmax_that_no_loss_reads(K):
    class Endpoint(K.Layer):
        def call(self, x):
            self.add_loss(K.ops.mean(x * x))
            return K.ops.softmax(x)

    return trained(K, [K.layers.Dense(1), Endpoint()], None, X).get_weights()


def with_targets_for_one_of_two_outputs(K):
    inputs = K.Input((4,))
    hidden = K.layers.Dense(2, kernel_initializer="ones")(inputs)
    model = K.Model(inputs, [hidden, K.layers.Dense(1, kernel_initializer="ones")(hidden)])
    model.compile("sgd", [None, "mse"])
    model.fit(X, X[:, :1], shuffle=False, verbose=0)
    return model.get_weights()


def with_an_array_in_two_lists(K):
    return [trained(K, [K.layers.Dense(2)], "mse", X, X[:, :2]).predict([[X]], verbose=0)]


def with_a_frame(K):
    result = trained(K, [K.layers.Dense(1, "sigmoid")], "binary_crossentropy", FRAME, LABELS.clip(0, 1).rename("y"))
    result = result.predict(FRAME, verbose=0)
    return [result[2], result[:, 0], (result > 0.5).astype(int).flatten(), result.reshape(3, 3), result.argmax(axis=0)]


def with_labels_in_digits(K):
    return [K.utils.to_categorical(np.array(["2", "0", "10"], object))]


SCRIPTS = [
    with_a_table_of_integers,
    with_a_count_of_batches,
    with_a_sparse_matrix,
    with_a_softmax_that_no_loss_reads,
    with_targets_for_one_of_two_outputs,
    with_an_array_in_two_lists,
    with_a_frame,
    with_labels_in_digits,
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You are using a softmax")
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_gives_what_it_gives_in_keras(script):
    import keras

    for ours, theirs in zip(script(gg), script(keras), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_an_integer_variable_can_be_reshaped(backend):
    places = gg.Variable([[2, 0], [3, 1]], dtype="int32", trainable=False)
    picked = gg.function(lambda x: gg.ops.take(x, gg.ops.reshape(places, (-1,)), axis=1), backend=backend)
    assert np.array_equal(picked(X), X[:, [2, 0, 3, 1]])


def test_a_number_that_names_a_column_of_predictions_warns():
    model = trained(gg, [gg.layers.Dense(3, "softmax")], "sparse_categorical_crossentropy", FRAME, LABELS)
    result = model.predict(FRAME, verbose=0)
    with pytest.warns(UserWarning, match="in Keras it is a row"):
        assert result[1].equals(result.iloc[:, 1])


def test_a_sparse_matrix_that_is_too_large_to_be_dense_is_refused():
    model = gg.Sequential([gg.Input((4,)), gg.layers.Dense(1)])
    with pytest.raises(gg.errors.OutOfMemoryError, match="sparse `x`"):
        model.predict(scipy.sparse.coo_matrix((2**40, 4)))
