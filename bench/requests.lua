-- Sends the requests of a file in turn, over and over. Its lines are method, path and body.
-- The arguments are that file, and some text that every answer must hold.

local requests, sent, expected, only_thread = {}, 0
wrong = 0

function setup(thread)
  only_thread = thread
end

function init(arguments)
  expected = arguments[2]
  for line in io.lines(arguments[1]) do
    local method, path, body = line:match("^(%S+) (%S+) (.*)$")
    requests[#requests + 1] = wrk.format(method, path, nil, body ~= "" and body or nil)
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function response(status, _, body)
  if status ~= 200 or not body:find(expected, 1, true) then wrong = wrong + 1 end
end

function done(summary)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.timeout
  print(string.format("%d %d %d", summary.requests, failed + only_thread:get("wrong"), summary.duration))
end
