"""What each process of `test_cluster.py` runs: a scenario by name, and the engine's options."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import FunctionType, SimpleNamespace

import jax
from jax._src import compiler
from jax.sharding import NamedSharding, PartitionSpec

from jaxbatch import LLM, BeamSearchParams, EngineError, InputError, SamplingParams
from jaxbatch.distributed import cluster
from jaxbatch.engine.cluster import follower, leader
from jaxbatch.loader.safetensors_files import Checkpoint
from jaxbatch.runner import compilation
from jaxbatch.runner.model_runner import ModelRunner
from tests.support.fake_runner import FakeRunner, fake_runners
from tests.support.helpers import chosen, greedy, ids, run, tokens_of
from tests.support.quick import quick_programs, tune_process
from tests.support.tiny_models import random_prompt, read_checkpoint
from tests.support.traffic import PARAMS, PROMPTS


def error_of(call):
    try:
        call()
    except (InputError, EngineError) as error:
        return f"{type(error).__name__}: {error}"


def traffic(options):
    reads, read, width, beams = {}, Checkpoint.read, options.pop("beams", 0), []

    def counting_read(self, tensor, part):
        array = read(self, tensor, part)
        if array.size > 16:  # more than the corner that is hashed
            reads[tensor.name] = reads.get(tensor.name, 0) + array.size
        return array

    Checkpoint.read = counting_read
    with LLM(**options) as llm:
        if width:
            params = BeamSearchParams(beam_width=width, max_tokens=6)
            beams = llm.beam_search(ids(PROMPTS[1]), params)[0].sequences
        results = run(llm, PROMPTS, PARAMS)
        outputs = [output for result in results for output in result.outputs]
        return {
            "tokens": tokens_of(results),
            "logprobs": [x for o in outputs for x in chosen(o.token_ids, o.logprobs)],
            "unseeded": tokens_of(run(llm, PROMPTS[:1] * 2, SamplingParams(max_tokens=8))),
            "stats": llm.stats(),
            "beams": [beam.tokens for beam in beams],
            "reads": reads,
        }


def manners(options):
    """Calls that differ between the processes."""
    with fake_runners():
        llm, me, report = LLM(**options), jax.process_index(), {}
    llm.warmup()
    report["different"] = error_of(lambda: run(llm, [[3, 4 + me]], greedy(2)))
    report["one refuses"] = error_of(lambda: run(llm, [[3, 4 + 1000 * me]], greedy(2)))
    FakeRunner.step_seconds = 0.003
    handles = [llm.submit(ids(random_prompt(3, seed)), greedy(12)) for seed in range(20)]
    next(iter(handles[1]))
    for handle in handles[1 + me :: 2]:
        handle.abort()
    outputs = [handle.result().outputs[0] for handle in handles]
    report["own"] = [(output.token_ids, output.finish_reason) for output in outputs]
    report["stream"] = [t for d in llm.stream(ids(PROMPTS[3]), greedy(5)) for t in d.token_ids]
    report["together"] = tokens_of(run(llm, [PROMPTS[3]], greedy(5)))
    report["stats"] = llm.stats()
    if me == 0:  # the other has gone on to exit, and still works for this one
        report["alone"] = error_of(lambda: run(llm, [[3]], greedy(2)))
        report["served"] = llm.submit(ids(PROMPTS[3]), greedy(5)).result().outputs[0].token_ids
    return report


def endless(options):
    cluster.HEARTBEAT_SECONDS = 5
    llm = LLM(**options)
    run(llm, [[3]] * 2, greedy(2))
    for _ in range(1000):
        print("generating")
        run(llm, [[3]] * 2, greedy(400))


def raising(options):
    """One process raises in the block, while the other waits for something else."""
    with suppress(ZeroDivisionError), LLM(**options) as llm:
        if jax.process_index() == int(os.environ["RAISER"]):
            raise ZeroDivisionError
        while not (error := error_of(lambda: llm.submit(ids([3]), greedy(1)).result())):
            time.sleep(0.1)
        return error


def raising_in_a_step(options):
    """As `raising`, once both have begun a step, which process 1 is slow to finish."""
    begun, launch, launches = threading.Event(), ModelRunner.execute, []

    def slow_launch(*args):
        begun.set()
        time.sleep(4 * jax.process_index() * (not launches))  # longer than a failure is waited for
        launches.append(launch(*args))
        return launches[-1]

    ModelRunner.execute, error = slow_launch, None
    with suppress(ZeroDivisionError), LLM(**options) as llm:
        if jax.process_index() == int(os.environ["RAISER"]):
            begun.wait()
            raise ZeroDivisionError
        error = error_of(llm.submit(ids([3]), greedy(400)).result)
    threads = [thread for thread in threading.enumerate() if thread.name == "jaxbatch"]
    return {"error": error, "launches": len(launches), "threads": len(threads)}


def failing_in_a_step(options):
    """Process 0 fails in a step that process 1 does not come back from."""

    def launch(*args):
        time.sleep(60 * jax.process_index())
        raise MemoryError

    ModelRunner.execute = launch
    with LLM(**options) as llm:
        return error_of(lambda: run(llm, [[3]], greedy(1)))


def hanging(options):
    """Process 1 never comes back from a step. With RAISER, that script raises meanwhile."""
    begun, launch = threading.Event(), ModelRunner.execute

    def hanging_launch(runner, step, *args, **kwargs):
        if any(chunk.tokens == [4] for chunk in step[0].chunks):
            begun.set()
            time.sleep(1000 * jax.process_index())
        return launch(runner, step, *args, **kwargs)

    def script():
        with LLM(**options) as llm:
            run(llm, [[3]], greedy(2))  # so that no compilation is timed
            if "RAISER" not in os.environ:
                llm._engine.loop._step_timeout = 1
                run(llm, [[4]], greedy(2))
            llm.submit(ids([4]), greedy(2))
            begun.wait()
            raise ZeroDivisionError

    ModelRunner.execute = hanging_launch  # early, since process 1's script may lag behind its steps
    leader.WIND_DOWN_SECONDS = follower.WIND_DOWN_SECONDS = 1
    with suppress(ZeroDivisionError):
        print("REPORT", json.dumps(error_of(script)), flush=True)
    os._exit(0)  # JAX's own exit would wait for the step


def other_release(options):
    """The same programs, with arguments of another name if RENAMED is set."""
    bind = compilation.bind

    def renaming(*args):
        def renamed(*others):
            return bound(*others)

        renamed.__name__ = (bound := bind(*args)).__name__
        return renamed

    compilation.bind = renaming if "RENAMED" in os.environ else bind
    with LLM(**options) as llm:
        return tokens_of(run(llm, PROMPTS[:1], greedy(3)))


def interrupted(options):
    """Process 1 gets Ctrl-C as it waits, at exit, for process 0 to close."""
    llm = LLM(**options)
    if jax.process_index():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return None
    print(error_of(lambda: run(llm, [[3]], greedy(1))))
    while not (error := error_of(llm._engine.loop.check_open)):
        time.sleep(0.1)
    return error


def linked(options):
    with LLM(**options) as llm:
        own = llm.submit(ids(PROMPTS[jax.process_index()]), greedy(3)).result()
        together = run(llm, PROMPTS[:2], greedy(3))
        return {"own": tokens_of([own]), "together": tokens_of(together), "stats": llm.stats()}


def updated(options):
    """With a trainer's arrays, which span the processes."""
    tensors, report = read_checkpoint(Path(options.pop("trained")))[1], {}
    with LLM(**options) as llm:
        me, grid = jax.process_index(), jax.make_mesh((jax.device_count(),), ("fsdp",))

        def spread(x):
            sharding = NamedSharding(grid, PartitionSpec(*[None] * (x.ndim - 1), "fsdp"))
            return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

        own = {"model.norm.weight": tensors["model.norm.weight"] + me}
        report["different"] = error_of(lambda: llm.update_weights(tensors | own))
        report["one refuses"] = error_of(lambda: llm.update_weights({} if me else tensors))
        handle = llm.submit(ids(PROMPTS[1]), greedy(8))
        with jax.set_mesh(grid):
            llm.update_weights(jax.tree.map(spread, tensors))
        report["old"] = tokens_of([handle.result(0)])
        awake = sum(array.nbytes for array in jax.live_arrays())
        llm.sleep(level=2)
        report["kept"] = sum(array.nbytes for array in jax.live_arrays()) / awake
        llm.wake_up()
        return report | {"new": tokens_of(run(llm, PROMPTS[1:2], greedy(8)))}


def failing_start(options):
    return error_of(lambda: LLM(**options))


def own_initialisation(options):
    jax.distributed.initialize(**options.pop("cluster"))
    alone = LLM(**options | {"pipeline_parallel_size": 1})
    own = tokens_of(run(alone, [PROMPTS[jax.process_index()]], greedy(3)))
    return {"own": own, "together": tokens_of(run(LLM(**options), PROMPTS[:2], greedy(3)))}


def write_programs_in_every_process():
    """JAX lets only process 0 write to the disk cache, so process 1 would compile in every test."""
    write, first = (
        compiler._cache_write,
        SimpleNamespace(global_state=SimpleNamespace(process_id=0)),
    )
    compiler._cache_write = FunctionType(write.__code__, vars(compiler) | {"distributed": first})


if __name__ == "__main__":
    tune_process()
    if sys.argv[1] != "other_release":
        write_programs_in_every_process()
    with quick_programs():
        print("REPORT", json.dumps(globals()[sys.argv[1]](json.loads(sys.argv[2]))))
