"""The public interface as text, and what counts as breaking it."""

import argparse
import ast
import inspect
import re
from pathlib import Path

import keras

import _keras_capsules_launcher as launcher
import keras_capsules as kc
from keras_capsules.cli._recipe import RECIPES

SNAPSHOT = Path(__file__).with_name("api.txt")
# Users get these from the library, and never make one.
_NO_CONSTRUCTOR = {"Gaussians", "ImageFiles", "SentenceClips", "Votes"}


def current():
    """Maps each name to its signature, or to "" if it has none."""
    found = dict([*_commands(), *_recipes(), *_saved_names()])
    for name in kc.__all__:
        value = getattr(kc, name)
        for member in value.__all__ if inspect.ismodule(value) else [None]:
            named = (f"{name}.{member}", getattr(value, member)) if member else (name, value)
            found.update(_described(*named))
    return found


def recorded():
    """A signature that gained an argument has a line for each form, and the last one counts."""
    lines = SNAPSHOT.read_text(encoding="utf-8").splitlines() if SNAPSHOT.exists() else []
    return dict(re.fullmatch(r"([^(]+)(.*)", line).groups() for line in lines)


def breaks(before, now):
    """Lists what would stop a program that was written against `before`."""
    found = [f"{name} is gone" for name in before if name not in now]
    for name in before.keys() & now.keys():
        if before[name] != now[name]:
            found += [f"{name}: {each}" for each in _signature_breaks(before[name], now[name])]
    return sorted(found)


def documented_attributes(cls):
    section = re.search(r"^Attributes:\n((?:    .*\n?)+)", inspect.getdoc(cls) or "", re.MULTILINE)
    return re.findall(r"^    (\w+):", section[1], re.MULTILINE) if section else []


def _described(name, value):
    is_made_by_users = value.__name__ not in _NO_CONSTRUCTOR
    if not inspect.isclass(value):
        yield name, _signature(value)
        return
    is_error = issubclass(value, Exception)
    yield name, _signature(value) if is_made_by_users and not is_error else ""
    yield from ((f"{name}.{each}", "") for each in documented_attributes(value))
    foreign = [each for each in value.__mro__ if not each.__module__.startswith("keras_capsules")]
    # Keras decides what its own methods take.
    for each in set(dir(value)).difference(*map(dir, foreign)):
        if not each.startswith("_"):
            member = getattr(value, each)
            yield f"{name}.{each}", _signature(member) if inspect.isroutine(member) else ""


def _signature(function):
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


def _commands(parser=None):
    """A flag's default stands as an argument, and each of its choices as a name."""
    parser = parser or launcher.build_parser()
    positions = [each for each in parser._actions if not each.option_strings]
    if isinstance(positions[0] if positions else None, argparse._SubParsersAction):
        for command in positions[0].choices.values():
            yield from _commands(command)
    else:
        arguments = (each.dest + "=None" * (each.nargs == "?") for each in positions)
        yield from ((f"{parser.prog} {x.dest} takes {_count(x)}", "") for x in positions)
        yield parser.prog, f"({', '.join(arguments)})"
    for action in parser._actions:
        for name in (f"{parser.prog} {flag}" for flag in action.option_strings):
            yield name, "(value)" if action.required else f"(value={action.default!r})"
            yield f"{name} takes {_count(action)}", ""
            yield from ((f"{name} {choice}", "") for choice in action.choices or ())


def _count(action):
    return 1 if action.nargs is None else action.nargs


def _recipes():
    """An unfinished run resumes only with the recipe that it began with."""
    for name, by_model in RECIPES.items():
        for model, recipe in by_model.items():
            values = {**vars(recipe), "optimizer_class": recipe.optimizer_class.__name__}
            arguments = ", ".join(f"{key}={value!r}" for key, value in values.items())
            yield f"recipe {name} {model}", f"(*, {arguments})"


def _saved_names():
    """Files name private classes too."""
    names = keras.saving.get_custom_objects()
    return ((f"saved as {name}", "") for name in names if name.startswith("keras_capsules>"))


def _signature_breaks(before, now):
    if not (before and now):
        yield "it is no longer called as it was"
        return
    (old_order, old), (new_order, new) = _parameters(before), _parameters(now)
    if new_order[: len(old_order)] != old_order:
        yield "the positional arguments have moved"
    for name, default in old.items():
        if name not in new:
            yield f"`{name}` is gone"
        elif default not in (None, new[name]):
            yield f"the default of `{name}` has changed"
    yield from (f"`{name}` is new and required" for name in new.keys() - old if new[name] is None)


def _parameters(signature):
    """Returns the positional names, and each name's default, with None for a required one."""
    arguments = ast.parse(f"def f{signature}: pass").body[0].args
    order = [each.arg for each in arguments.args]
    values = [None] * (len(order) - len(arguments.defaults)) + arguments.defaults
    names = [*order, *(each.arg for each in arguments.kwonlyargs)]
    pairs = zip(names, [*values, *arguments.kw_defaults], strict=True)
    defaults = {name: value and ast.unparse(value) for name, value in pairs}
    rest = {"*": arguments.vararg, "**": arguments.kwarg}
    return order, defaults | {stars: "any" for stars, present in rest.items() if present}
