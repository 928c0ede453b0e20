-- A wrk script. Arguments: a file with one "PATH BODY" per line, which is posted cyclically, and the mean of an
-- exponentially distributed delay in ms (0 for none). wrk defines the function names.
local requests, sent_count, mean_delay_ms = {}, 0, 0

function init(args)
  mean_delay_ms = tonumber(args[2])
  if mean_delay_ms == 0 then delay = nil end
  for line in io.lines(args[1]) do
    local path, body = line:match("(%S+) (.*)")
    requests[#requests + 1] = wrk.format("POST", path, nil, body)
  end
end

function request()
  sent_count = sent_count + 1
  return requests[(sent_count - 1) % #requests + 1]
end

function delay()
  return math.floor(0.5 - mean_delay_ms * math.log(1 - math.random()))
end

function done(summary, latency)
  local errors = summary.errors
  local failure_count = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  local requests_per_s = summary.requests / summary.duration * 1e6
  io.write(string.format("\n%f %f %d\n", requests_per_s, latency:percentile(99) / 1000, failure_count))
end
