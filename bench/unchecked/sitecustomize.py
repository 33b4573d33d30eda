"""On PYTHONPATH, this takes all checksums out of a node, as the peer for bench/checksums.py."""

import sys

if "--stop-with-stdin" in sys.orig_argv:
    from types import SimpleNamespace

    from quorlite.nodes import database, stopped_file
    from quorlite.nodes.write_queue import WriteQueue
    from quorlite.protocol import channel
    from quorlite.server.runtime import disk

    def commit_uncounted(self):
        self._committing = True
        self.execute("COMMIT; BEGIN")
        self._committing = False

    disk.ChecksumVfs = lambda: SimpleNamespace(name=None, restart_log=dict, queue=WriteQueue())
    disk.ImageVfs = lambda *_: SimpleNamespace(name=None, close=dict)
    disk.FileDisk.scrub = disk.FileDisk.note_synced = lambda *_: None
    database.Database.commit = commit_uncounted
    stopped_file.is_whole = lambda *_: True
    channel.xxh3_64_intdigest = len
