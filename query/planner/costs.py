"""X"""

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
# What a fragment's request and report weigh, and a pull's.
FRAGMENT_BYTES = 190
PULL_BYTES = 45
