"""Models with a `call` or a `train_step` of their own."""

import ggnet as gg


class WrittenStep:
    """Trains as any model does, but by a step that is written out."""

    def train_step(self, data):
        x, y, sample_weight = gg.utils.unpack_x_y_sample_weight(data)
        with gg.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(x, y, y_pred, sample_weight)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.metrics[0].update_state(loss, gg.tree.flatten(y)[0].shape[0])
        return self.compute_metrics(x, y, y_pred, sample_weight)


class Chain(gg.Model):
    def __init__(self, links, **kwargs):
        super().__init__(**kwargs)
        self.links = links

    def call(self, x, training=None):
        for link in self.links:
            x = link(x)
        return x


class WithStep(WrittenStep, gg.Model):
    """Takes inputs and outputs."""


class ChainWithStep(WrittenStep, Chain):
    pass


BY_NAME = {cls.__name__: cls for cls in (WithStep, Chain, ChainWithStep)}
