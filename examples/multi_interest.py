"""Multi-interest retrieval (Li et al., 2019): several query vectors for each user's history.

python examples/multi_interest.py --data ml-100k/u.data

The protocol is that of Cen et al. (2020). Test users are unseen. The first 80% of a user's events
are the history, the rest are to be found, and every item is ranked.
"""

import argparse
import csv
import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops
from matplotlib.figure import Figure
from sklearn.metrics.pairwise import cosine_similarity

import keras_capsules as kc

HISTORY, DIM, BATCH_SIZE, MIN_EVENTS = 20, 64, 256, 5
HEADINGS = ("(user|customer)[ _]?(id)?", "(item|movie|product)[ _]?(id)?", "time[ _]?(stamp)?|date")

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", type=Path, metavar="FILE", help="rows of user, item, rating and time")
parser.add_argument("--interests", type=int, nargs="+", default=[4, 1], help="one model for each")
parser.add_argument("--agreement", choices=["cosine", "dot"], default="cosine")
parser.add_argument("--paper", action="store_true", help="train with label-aware attention")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--validate", action="store_true", help="score the validation users")
parser.add_argument("--out", type=Path, default=Path("runs/multi_interest"), metavar="DIR")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="on generated users with two tastes each")
kc.distribute.add_flags(parser)
arguments = parser.parse_args()
if not (arguments.data or arguments.quick):
    parser.error("give MovieLens-100k's u.data as --data, or try --quick")
strategy = kc.distribute.get_strategy(arguments.strategy)
out = kc.distribute.output_folder(strategy, arguments.out)
keras.config.set_dtype_policy(arguments.precision)


def seconds(text: str) -> float:
    is_number = re.fullmatch(r"[\d.]+", text)
    return float(text) if is_number else datetime.fromisoformat(text).timestamp()


def read_events(path: Path) -> Any:
    """Returns users, items and times. Without headings, the columns are those of u.data."""
    try:
        lines = path.read_text("utf-8-sig").replace("::", "\t").rstrip().split("\n")
    except (OSError, UnicodeError) as error:
        parser.error(f"--data must be a text file in UTF-8: {error}")
    separator = next((each for each in "\t;," if each in lines[-1]), " ")
    columns, width = [0, 1, 3], 4
    events: list[tuple[str, str, float]] = []
    for number, line in enumerate(lines, 1):
        row = csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True)
        cells = [each.strip() for each in next(row)]
        # RecBole writes a type after each heading, as in "user_id:token".
        names = [each.lower().split(":")[0] for each in cells]
        named = [[at for at, x in enumerate(names) if re.fullmatch(each, x)] for each in HEADINGS]
        if all(len(each) == 1 for each in named):
            columns, width = [each[0] for each in named], len(cells)
        elif sum(map(bool, cells)) > (0 if events else 2):
            try:
                user, item, time = [
                    cells[at] for at in columns if len(cells) >= width and cells[at]
                ]
                if any(cells[width:]):
                    raise ValueError
                events.append((user, item, seconds(time)))
            except ValueError:
                parser.error(
                    f"line {number} of {path} must have the headings user, item and time, once "
                    f"each, or {width} cells, whose time is a number or like 2024-12-31. "
                    f"Received: {line!r}"
                )
    if not events:
        parser.error(f"{path} has no rows of user, item, rating and time")
    return zip(*events, strict=True)


def numbered(ids: Any) -> tuple[Any, Any]:
    """Returns the distinct ids in order, and each id's number. Number 0 is for padding."""
    distinct = sorted(set(ids), key=lambda each: (len(str(each)), each))
    numbers = {each: at for at, each in enumerate(distinct, 1)}
    return np.array(distinct), np.array([numbers[each] for each in ids])


def generated_events() -> Any:
    rng = np.random.default_rng(0)
    genres = rng.integers(20, size=(300, 2))[:, np.arange(20) % 2]
    items = 10 * genres + rng.integers(10, size=genres.shape)
    return np.array([(user, item, time) for (user, time), item in np.ndenumerate(items)]).T


users, items, times = read_events(arguments.data) if arguments.data else generated_events()
(_, users), (item_ids, items) = numbered(users), numbered(items)
order, num_items = np.lexsort((items, times, users)), len(item_ids) + 1
timelines = dict(enumerate(np.split(items[order], np.flatnonzero(np.diff(users[order])) + 1), 1))
timelines = {user: each for user, each in timelines.items() if len(each) >= MIN_EVENTS}
training = [each for user, each in timelines.items() if user % 10 > 1]
scored = [each for user, each in timelines.items() if user % 10 == arguments.validate]
if not (training and scored):
    parser.error(f"--data needs more users with {MIN_EVENTS} events. Received: {len(timelines)}")


def last_items(timelines: list[Any]) -> Any:
    return keras.utils.pad_sequences(timelines, HISTORY)


x_train = last_items([each[:cut] for each in training for cut in range(MIN_EVENTS - 1, len(each))])
y_train = np.concatenate([each[MIN_EVENTS - 1 :] for each in training])
pasts, futures = zip(*(np.split(each, [len(each) * 4 // 5]) for each in scored), strict=True)
x_test = last_items(list(pasts))


class Retriever(keras.Model):
    """Gives each interest's score for each item, `(batch, interests, items)`."""

    def __init__(self, num_items: int, interests: int, agreement: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.arguments = {"num_items": num_items, "interests": interests, "agreement": agreement}
        self.items = keras.layers.Embedding(num_items, DIM, mask_zero=True)
        self.dropout = keras.layers.Dropout(0.3)
        self.capsules = kc.layers.MultiInterestCapsules(interests, DIM, agreement=agreement)
        self.query = keras.layers.Dense(DIM)

    def call(self, histories: Any) -> Any:
        interests = self.capsules(self.dropout(self.items(histories)))
        return ops.einsum("bkd,id->bki", self.query(interests), self.items.embeddings)

    def get_config(self) -> dict[str, Any]:
        """`local_copy` takes a model off its replicas by saving and loading it."""
        return {**super().get_config(), **self.arguments}


def next_item_loss(next_items: Any, scores: Any) -> Any:
    """Scores the next item by the interests that fit it best, and against all other items."""
    next_items = ops.cast(ops.reshape(next_items, (-1,)), "int32")
    if arguments.paper:
        # Label-aware attention: every item is scored by the interests that fit the true one.
        fits = ops.take_along_axis(scores, next_items[:, None, None], 2)
        attended = ops.sum(ops.softmax(ops.stop_gradient(fits), 1) * scores, 1)
    else:
        # The other items get their own best interests too, as they will in serving.
        attended = ops.max(scores, 1)
    return keras.losses.sparse_categorical_crossentropy(next_items, attended, from_logits=True)


def top_items(scores: Any, count: int) -> Any:
    """Takes `(users, items)`, and never returns the padding."""
    return np.argsort(-scores[:, 1:], 1, kind="stable")[:, :count] + 1


def recalls(scores: Any) -> dict[str, float]:
    unseen = scores.astype(float)
    for row, past in zip(unseen, pasts, strict=True):
        row[past] = -np.inf

    def recall(scores: Any, count: int) -> float:
        pairs = zip(futures, top_items(scores, count), strict=True)
        return float(np.mean([np.isin(future, found).mean() for future, found in pairs]))

    return {
        "recall_at_20": recall(scores, 20),
        "recall_at_50": recall(scores, 50),
        "unseen_recall_at_20": recall(unseen, 20),
    }


watched = np.array([np.bincount(each, minlength=num_items) > 0 for each in training])
# An item's likeness to itself would only recommend the history.
likeness = cosine_similarity(watched.T) * (1 - np.eye(num_items))
results = {
    "popularity": recalls(np.tile(watched.sum(0), (len(x_test), 1))),
    "item-to-item cosine": recalls(likeness[x_test].sum(1)),
}
for interests in arguments.interests:
    keras.utils.set_random_seed(arguments.seed)
    batches = kc.distribute.batches(
        strategy, x_train, y_train, batch_size=BATCH_SIZE, seed=arguments.seed
    )
    with strategy.scope():
        model = Retriever(num_items, interests, arguments.agreement)
        rate = keras.optimizers.schedules.CosineDecay(0.005, arguments.epochs * len(batches))
        model.compile(keras.optimizers.Adam(rate), next_item_loss)
    model.fit(batches, epochs=arguments.epochs, shuffle=False, verbose=2)
    model = kc.distribute.local_copy(model)
    model.save_weights(out / f"interests_{interests}.weights.h5")
    # Serving has no label, so an item gets the score of the interest that likes it most.
    scores = model.predict(x_test, verbose=0).max(1)
    results[f"{interests} interest{'s' * (interests > 1)}"] = recalls(scores)
    print("For the first user, the top five are", item_ids[top_items(scores, 5)[0] - 1])

figure = Figure(figsize=(7, 3), layout="constrained")
axes = figure.subplots()
bars = axes.barh(list(results), [100 * each["recall_at_20"] for each in results.values()])
axes.bar_label(bars, fmt="%.1f", padding=3)
axes.set(xlabel="Recall@20, in percent")
axes.margins(x=0.1)
figure.savefig(out / "recall.png")
(out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
print(results)
