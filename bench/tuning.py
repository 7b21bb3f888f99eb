"""How near to the best settings `tune` ends, and how often it adopts what is no better."""

from bench.measure import at_least, at_most
from tests.support import tuning

NEAR = "{value:.1f}% (target: at least {target:.0f}%), in {taken:.0f} of 60 measurements. Random search: {random:.1f}%"


def near_the_best(name, label, landscape, seeds, target=None):
    found = tuning.shares(landscape, range(seeds))
    figures = {"random": 100 * found["random_is_near"], "taken": found["measurements"]}
    return at_least(f"tune.{name}", label, 100 * found["is_near"], target or figures["random"], NEAR, **figures)


def a_bowl():
    """500 seeds, none of which the search was developed on. A grid of 3 by 4 by 5, and a quadratic bowl whose worst is
    half its best, with its top and its keys' weights drawn for each seed. 20 boots, each with up to three measurements
    of 10% noise. Random search boots 20 settings, measures each three times, and takes the highest mean."""
    yield near_the_best("bowl", "Searches that end within 5% of the best", tuning.bowl, 500, 85)


def harder_landscapes():
    """The same on 200 seeds, where the target is only to beat random search. In the narrow bowl one setting of the 60
    is within 5%. In the rough space each value has a random effect, and two keys interact."""
    yield near_the_best("narrow_bowl", "The same, in a narrow bowl", tuning.centred_bowl, 200)
    yield near_the_best("rough", "The same, in a rough space", tuning.rough, 200)


def equal_settings():
    """1,000 seeds of the search and then its A/B, with the same noise, where all 60 settings are equal."""
    adopted = 100 * tuning.shares(tuning.flat, range(1000))["is_adopted"]
    sentence = "{value:.1f}% (target: at most {target:g}%)"
    yield at_most("tune.equal_settings", "Tuning runs that adopt settings that are no better", adopted, 5, sentence)


BENCHMARKS = [a_bowl, harder_landscapes, equal_settings]
