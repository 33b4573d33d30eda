import asyncio

import pytest

from quorlite.chaos.simulation import Simulation
from quorlite.protocol import limits
from quorlite.protocol.channel import Channel
from quorlite.protocol.messages import Done, ReadClock
from quorlite.protocol.supervisor import Supervisor


class Wire:
    """Stands for a connection, and keeps the call numbers that each write carried."""

    def __init__(self, supervisor):
        self.writes = []
        self._far_end = Channel(supervisor, lambda number, _: self.writes[-1].append(number))
        self._far_end.greeted = True

    def write(self, data):
        self.writes.append([])
        self._far_end.data_received(data)

    def is_closing(self):
        return False

    def get_write_buffer_size(self):
        return 0


@pytest.mark.parametrize(("last_is_spare", "soon"), [(False, [[1, 2, 3]]), (True, [])])
def test_spare_messages_share_the_next_write_and_wait_only_a_moment_for_it(last_is_spare, soon):
    async def scenario():
        supervisor = Supervisor()
        channel, wire = Channel(supervisor, lambda *_: None), Wire(supervisor)
        channel.connection_made(wire)
        for number, spare in ((1, True), (2, True), (3, last_is_spare)):
            assert wire.writes == []
            channel.send(number, ReadClock(), spare)
            await asyncio.sleep(limits.SPARE_SEND_SECONDS / 4)
        assert wire.writes == soon
        await asyncio.sleep(limits.SPARE_SEND_SECONDS / 2)
        channel.send(4, Done())
        await asyncio.sleep(limits.SPARE_SEND_SECONDS / 4)
        assert wire.writes == [[1, 2, 3], [4]]

    with Simulation(nodes=1, replicas=1) as sim:
        sim.run(scenario())
