"""Deep Q-learning with a target network, on a small maze."""

import numpy as np

import ggnet as gg
from ggnet import layers as L

MAZE = """\
S..#...
.#.#.#.
.#...#.
.####..
...#.#.
.#...#G""".split()
MOVES = [(-1, 0), (1, 0), (0, -1), (0, 1)]
CELLS = [(row, column) for row, line in enumerate(MAZE) for column, mark in enumerate(line) if mark != "#"]
START, GOAL = 0, len(CELLS) - 1
STATES = np.eye(len(CELLS), dtype=np.float32)
DISCOUNT = 0.9


def move(cell, action):
    """The next cell. A wall leaves it as it is."""
    place = CELLS[cell][0] + MOVES[action][0], CELLS[cell][1] + MOVES[action][1]
    return CELLS.index(place) if place in CELLS else cell


def shortest_path():
    reached, steps = {START}, 0
    while GOAL not in reached:
        reached, steps = reached | {move(cell, action) for cell in reached for action in range(4)}, steps + 1
    return steps


gg.utils.set_random_seed(0)
generator = np.random.default_rng(0)
model = gg.Sequential([gg.Input((len(CELLS),)), L.Dense(64, "relu"), L.Dense(4)])
model.compile(gg.optimizers.Adam(0.002), "huber")

TOTAL = 8000
memory, cell = np.zeros((TOTAL, 3), int), START
with gg.Trainer(model, batch_size=64) as trainer:
    target = trainer.snapshot()
    for step in range(TOTAL):
        explores = generator.random() < max(0.2, 1 - step / 4000)
        action = generator.integers(4) if explores else trainer.predict(STATES[[cell]]).argmax()
        memory[step] = cell, action, move(cell, action)
        ends = memory[step, 2] == GOAL or step % 25 == 24
        cell = generator.integers(GOAL) if ends else memory[step, 2]

        cells, actions, following = memory[generator.integers(step + 1, size=64)].T
        returns = np.where(following == GOAL, 1, DISCOUNT * target.predict(STATES[following], 64).max(1))
        # A weight per output element: only the Q-value of the action that was taken has a target.
        taken = np.eye(4)[actions]
        trainer.step(STATES[cells], taken * returns[:, None], sample_weight=taken)
        trainer.update_target(target, tau=0.02)

policy, path = model.predict_classes(STATES), [START]
while path[-1] != GOAL and len(path) < 100:
    path.append(move(path[-1], policy[path[-1]]))
print(f"Steps that the learned policy takes: {len(path) - 1}")
print(f"Steps on the shortest path: {shortest_path()}")
