"""Sets the prices by which plans are compared.

The unit of cost is one byte moved between nodes. Work is priced at the number of bytes that it
would be worth moving to avoid it.
"""

# A row that moves passes through Python twice, and is inserted again.
COPY_ROW = 20
HASH_ROW = 1.0
SCAN_ROW = 0.1
# Every plan reads each table once. This is for a row of any further pass.
REREAD_ROW = 1.0
START_STEP = 60
# A round of a recursion waits for the network. Each of its keys is sent, stored and looked up.
ROUND = 5000
ASK_KEY = 30
SQLITE_STEP = 0.1
# These are the bytes of a fragment's request and report, and of the messages of one pull.
FRAGMENT_BYTES = 190
PULL_BYTES = 45
