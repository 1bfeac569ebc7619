import asyncio
from types import SimpleNamespace

import pytest

from baton_router.placement.snapshot import Demand, Policy
from baton_router.serving.dispatcher import Dispatcher


class Stranded:
    must_run_alone, excluded = False, frozenset()

    def demand(self):
        return Demand(keys=[], length=1, total_len=2, is_first_leg=True)

    def end_lease(self):
        pass


@pytest.mark.parametrize("turns", range(4))
def test_it_can_be_cancelled_just_as_the_fleet_changes(turns):
    async def scenario():
        dispatcher = Dispatcher(SimpleNamespace(ready=[], serving=[], usable=[]), Policy())
        dispatcher.dispatch(choice := Stranded())
        running = asyncio.create_task(dispatcher.run())
        for _ in range(10):
            await asyncio.sleep(0)
        dispatcher.withdraw(choice)
        dispatcher.on_change()
        for _ in range(turns):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running], timeout=5)
        assert running.cancelled()

    asyncio.run(scenario())
