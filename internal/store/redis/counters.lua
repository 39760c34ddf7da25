-- Runs a batch of store.Op. batch.go fills in the names in capitals.
--
-- Most ops take a short cut: one command for each window that the node has read
-- before, and two for each token bucket with no lease out. It is undone if a counter
-- is full, or a window is lower than the node saw it. The rules are loaded only when
-- an op needs them, since that costs as much as two ops.
--
-- KEYS: the counters of all ops, in order.
-- ARGV: the packed batch; the prefix of hold markers.
-- Batch: the UTC day for which calendar windows were worked out, or -1; then for
-- each op: verb, count, units, lease, moment; and for each of its counters: limit,
-- mark, burst, ends, kind, shadow. For a take, the moment is until when it may take
-- the short cut, and the mark is its last reading. For an adjustment they are the time
-- and the window of its charge. A fixed window ends at minus its length.
-- Reply: the time; then for each op: taken, lease; and for each of its counters:
-- used, at, held, short. An op that took the short cut gives SHORT_CUT and each
-- counter's used, or only AS_SEEN if all were windows that nobody else had touched.
-- On the wrong day nothing runs, and the reply is the time alone.

-- packBucket returns a token bucket's value, and the time at which it expires.
local function packBucket(used, at, held, heldUntil, limit)
  return struct.pack('<dddd', used, at, held, heldUntil), string.format('%d', at + math.ceil(used / limit) + HOLD_LIFE - 1)
end

local function loadRules(now, reply)
  RULES
end

local pcall, unpack, type, keys, packed = redis.pcall, struct.unpack, type, KEYS, ARGV[1]

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local reply, size, key, rules = { now }, 1, 0, nil
local day, offset = unpack('<d', packed)
if day >= 0 and day ~= math.floor(now / DAY) then
  return reply
end

-- Most buckets of a batch end up alike, so the last one's texts are kept.
local lastUsed, lastLimit, value, expiry

while offset <= #packed do
  local verb, count, units, lease, moment, countersAt = unpack('<BHddd', packed, offset)
  local fits, tried, asSeen, hasBuckets = verb == TAKE and now < moment, 0, true, false
  while fits and tried < count do
    local limit, seen, burstAt = unpack('<dd', packed, countersAt + tried * COUNTER_BYTES)
    local name, used = keys[key + tried + 1], 0
    if seen > 0 then
      used = units == 1 and pcall('INCR', name) or pcall('INCRBY', name, string.format('%d', units))
      if used ~= seen + units then
        if type(used) ~= 'number' then
          fits = false
          break
        end
        fits, asSeen = used <= limit and used - units > seen, false
      end
    else
      local old, burst, ends = pcall('GET', name), unpack('<dd', packed, burstAt)
      if old and #old == BUCKET_BYTES then
        local was, at, held = unpack('<ddd', old)
        used, fits = was - (now - at) * limit, held == 0 and at <= now
      elseif old then
        fits = false
      end
      local weight = 0 - ends
      used, asSeen, hasBuckets = (used > 0 and used or 0) + units * weight, false, true
      fits = fits and used <= burst * weight
    end
    tried = tried + 1
    reply[size + 1 + tried] = used
  end

  if fits and asSeen then
    reply[size + 1], size = AS_SEEN, size + 1
  elseif fits then
    for i = 1, hasBuckets and count or 0 do
      local limit, seen = unpack('<dd', packed, countersAt + (i - 1) * COUNTER_BYTES)
      if seen == 0 then
        local used = reply[size + 1 + i]
        if used ~= lastUsed or limit ~= lastLimit then
          lastUsed, lastLimit, value, expiry = used, limit, packBucket(used, now, 0, 0, limit)
        end
        redis.call('SET', keys[key + i], value, 'PXAT', expiry)
      end
    end
    reply[size + 1], size = SHORT_CUT, size + 1 + count
  else
    rules = rules or loadRules(now, reply)
    size = rules(verb, count, units, lease, moment, countersAt, key, size, tried)
  end
  offset, key = countersAt + count * COUNTER_BYTES, key + count
end
reply[size + 1] = nil -- Redis reads no further
return reply
