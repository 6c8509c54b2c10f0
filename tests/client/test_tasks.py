"""asyncio tasks that overlap on one thread each keep their own call path."""

import asyncio
import contextvars
import gc
import sys
import time

import pytest
from harness import joules, measuring, paths, program, regions
from planted import burn

import moneq

pytestmark = [pytest.mark.usefixtures("package"), pytest.mark.every_python]


async def nest(*names):
    """Opens these regions inside one another, and lets the other tasks run at every edge."""
    with moneq.tag(names[0]):
        await asyncio.sleep(0)
        if names[1:]:
            await nest(*names[1:])
    await asyncio.sleep(0)


def test_overlapping_tasks_nest_under_the_regions_in_which_they_were_made():
    @moneq.tag("serve")
    async def serve():
        await asyncio.gather(nest("get", "io"), nest("put", "check", "io"), nest("get", "io"))
        await nest("close")

    with measuring() as run, moneq.tag("main"):
        asyncio.run(serve())
    below = {"get": 2, "get/io": 2, "put": 1, "put/check": 1, "put/check/io": 1, "close": 1}
    expected = {f"main/serve/{path}": calls for path, calls in below.items()}
    assert paths(run, "calls") == {"main": 1, "main/serve": 1} | expected
    assert not any(regions(run, "left_open").values())


def test_a_task_ends_its_own_call_of_a_region_that_another_is_in_too(package):
    async def request(outer, may_end):
        with moneq.tag(outer), moneq.tag("io"):
            await may_end.wait()

    async def main():
        events = {name: asyncio.Event() for name in ("first", "second")}
        first, second = (asyncio.create_task(request(*item)) for item in events.items())
        await asyncio.sleep(0)
        events["first"].set()
        await first
        burn(package, 10)
        events["second"].set()
        await second

    with measuring() as run:
        asyncio.run(main())
    assert paths(run) == joules({"first": 0, "first/io": 0, "second": 10, "second/io": 10})


def test_a_task_that_outlives_the_region_that_made_it_moves_up():
    async def main():
        with moneq.tag("outer"):
            with moneq.tag("launch"):
                task = asyncio.create_task(nest("late"))
            await task

    with measuring() as run:
        asyncio.run(main())
    assert set(paths(run)) == {"outer", "outer/launch", "outer/late"}


def test_a_cancelled_task_ends_its_regions(package):
    async def main():
        waiting = moneq.tag("waiting")(asyncio.Event().wait)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(waiting(), 0.01)
        burn(package, 5)

    with measuring() as run:
        asyncio.run(main())
    assert (regions(run, "left_open"), run["untagged_j"]) == ({"waiting": False}, joules(5))


def test_a_task_may_end_what_another_task_or_plain_code_started(package):
    async def start():
        moneq.start_tag("handed over")

    async def main():
        moneq.end_tag("plain")
        await asyncio.create_task(start())
        burn(package, 3)
        moneq.end_tag("handed over")
        burn(package, 4)

    with measuring() as run:
        moneq.start_tag("plain")
        asyncio.run(main())
    assert regions(run) == joules({"plain": 0, "handed over": 3})
    assert not any(regions(run, "left_open").values())


def test_work_that_is_sent_to_a_thread_has_that_threads_stack():
    async def main():
        with moneq.tag("waiting"):
            await asyncio.to_thread(moneq.tag("blocking")(time.monotonic))

    with measuring() as run:
        asyncio.run(main())
    assert set(paths(run)) == {"waiting", "blocking"}


def test_a_context_that_was_used_without_a_loop_may_later_run_in_one():
    context = contextvars.copy_context()

    async def main():
        other = asyncio.create_task(nest("other", "inner"))
        await asyncio.sleep(0)
        asyncio.get_running_loop().call_soon(moneq.tag("callback")(time.monotonic), context=context)
        await other

    with measuring() as run:
        context.run(moneq.tag("plain")(time.monotonic))
        asyncio.run(main())
    assert set(paths(run)) == {"plain", "callback", "other", "other/inner"}


@pytest.mark.parametrize("is_ended_elsewhere", [False, True])
def test_a_long_lived_task_keeps_no_memory_of_its_past_calls(is_ended_elsewhere):
    elsewhere = contextvars.Context()

    async def blocks_after(calls):
        for _ in range(calls):
            moneq.start_tag("request")
            if is_ended_elsewhere:
                elsewhere.run(moneq.end_tag, "request")
            else:
                moneq.end_tag("request")
        gc.collect()
        return sys.getallocatedblocks()

    async def main():
        with moneq.tag("serve"):
            before = await blocks_after(1000)
            return await blocks_after(20_000) - before

    with measuring() as run:
        assert asyncio.run(main()) < 500
    assert regions(run, "calls") == {"serve": 1, "request": 21_000}


def test_a_task_may_span_two_runs():
    async def main():
        with measuring(quiet=True):
            moneq.start_tag("stale")
        with measuring() as run:
            await asyncio.gather(nest("a", "b"), nest("c"))
        return run

    assert set(paths(asyncio.run(main()))) == {"a", "a/b", "c"}


def test_tags_do_not_import_asyncio():
    source = """
        import contextvars
        moneq.Initialize()
        contextvars.copy_context().run(moneq.tag("plain")(time.monotonic))
        moneq.Finalize()
        assert "asyncio" not in sys.modules
    """
    assert "plain" in program(source).stderr
