-- The rules of package memory, for the ops that counters.lua cannot finish by
-- itself. This is the body of its function loadRules(now, reply).

local call, pcall, unpack, format = redis.call, redis.pcall, struct.unpack, string.format
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local keys, packed, holdPrefix = KEYS, ARGV[1], ARGV[2]

-- Redis would print a large Lua number with an exponent, and is slow at it.
local function int(n)
  return n == 1 and '1' or format('%d', n)
end

-- A value of the wrong type reads as none, so that it cannot fail a whole batch.
local function get(key)
  local value = pcall('GET', key)
  if type(value) ~= 'table' then return value end
  if not string.find(value.err, '^WRONGTYPE') then error(value) end
end

-- A hold marker counts a window's leased units. It is not in KEYS, because a
-- missing key stalls a script for as long as its slot migrates; hence pcall.
local function held(c)
  return max(tonumber(pcall('GET', holdPrefix .. c.key)) or 0, 0)
end

local function hold(c, units)
  local marker = holdPrefix .. c.key
  local total = pcall('INCRBY', marker, int(units))
  if type(total) ~= 'number' then
    return
  elseif total <= 0 then
    call('DEL', marker)
  elseif units > 0 then
    call('PEXPIREAT', marker, int(min(now + HOLD_LIFE, c.at) - 1))
  end
end

-- Redis keeps a key through its expiry millisecond, so a window ends one later.
local function endAt(c, at)
  c.at = at
  call('PEXPIREAT', c.key, int(at - 1))
end

local function readWindow(c)
  local value = tonumber(get(c.key) or '')
  c.at = value and value % 1 == 0 and call('PEXPIRETIME', c.key) + 1
  -- Redis expires keys by the time at which the script began, a moment before now.
  c.exists, c.held = c.at and (c.at == 0 or c.at > now), 0
  if not c.exists then
    c.used, c.at = c.kind == COUNT_DOWN and -c.limit or 0, c.ends
    return
  end
  c.used = c.kind == COUNT_DOWN and 0 - value or value
  if c.at == 0 or c.at > c.ends then
    endAt(c, c.ends) -- it had no expiry, or one further off than its window
  elseif c.calendar and c.at ~= c.ends then
    local midnight = floor(c.at / DAY + 0.5) * DAY
    if midnight ~= c.at and midnight > now and math.abs(midnight - c.at) < LONGEST_SHIFT then
      endAt(c, midnight) -- a migration has shifted it
    end
  end
end

local function writeWindow(c)
  local value = int(c.kind == COUNT_DOWN and 0 - c.used or c.used)
  if c.exists then
    call('SET', c.key, value, 'KEEPTTL')
  else
    call('SET', c.key, value, 'PXAT', int(c.at - 1))
  end
end

local function drain(c, to)
  if to > c.at then
    -- A product too large to be exact is far more than used.
    c.used, c.at = max(c.used - (to - c.at) * c.limit, min(c.used, c.held * c.weight)), to
  end
end

local function readBucket(c)
  local value = get(c.key)
  if value and #value == BUCKET_BYTES then
    c.used, c.at, c.held, c.heldUntil = unpack('<dddd', value)
  else
    c.used, c.at, c.held, c.heldUntil = 0, now, 0, 0
  end
  if c.held > 0 and now >= c.heldUntil then
    drain(c, c.heldUntil)
    c.held = 0
  end
  drain(c, now)
end

local function writeBucket(c)
  local value, expiry = packBucket(c.used, c.at, c.held, c.heldUntil, c.limit)
  call('SET', c.key, value, 'PXAT', expiry)
end

local function read(c)
  if c.kind == TOKEN_BUCKET then readBucket(c) else readWindow(c) end
end

-- add changes a counter's used, and puts lease more units out on lease. Either may be negative.
local function add(c, change, lease)
  c.used = min(c.used + change, 2 * MAX_DEPTH)
  if c.kind ~= COUNT_DOWN then
    c.used = max(c.used, 0)
  end
  if c.kind == TOKEN_BUCKET then
    c.held = max(c.held + lease, 0)
    if lease > 0 then c.heldUntil = now + HOLD_LIFE end
    writeBucket(c)
  else
    writeWindow(c)
    if lease ~= 0 then hold(c, lease) end
  end
end

local function left(c)
  if c.kind == COUNT_UP then return c.limit - c.used end
  if c.kind == COUNT_DOWN then return 0 - c.used end
  return c.burst - ceil(c.used / c.weight)
end

local counters = {} -- the current op's; the tables are reused

local function take(count, units, lease)
  local taken = 1
  for i = 1, count do
    local c = counters[i]
    read(c)
    local room = left(c)
    c.short = units > 0 and room < units and 1 or 0
    if c.short == 0 then
      if lease > 0 then lease = min(lease, floor((room - units) / LEASE_SHARE)) end
    elseif c.shadow == 0 then
      taken = 0
      if c.kind ~= TOKEN_BUCKET then c.held = held(c) end
    elseif room > 0 then
      lease = 0 -- a cheaper request might still fit
    end
  end
  if taken == 0 or units == 0 then
    return taken, 0
  end
  if lease < SMALLEST_LEASE * units then lease = 0 end
  for i = 1, count do
    local c = counters[i]
    if c.short == 0 then add(c, (units + lease) * c.weight, lease) end
  end
  return taken, lease
end

-- A reset leaves its time behind, since the count that follows can pass for the old one.
local function resetMarker(c)
  return holdPrefix .. 'reset:' .. c.key
end

local function wasReset(c, since)
  return since <= (tonumber(pcall('GET', resetMarker(c))) or -1)
end

local function holdsCharge(c, chargedAt)
  if c.kind == TOKEN_BUCKET then
    return not wasReset(c, chargedAt)
  elseif not c.exists then
    return false
  elseif c.calendar then
    return c.at == c.mark and not wasReset(c, chargedAt)
  end
  -- A fixed window is known by its end. But that shifts a little when its slot
  -- migrates, and the short cut can miss the new one after another node's reset.
  local near, openedBefore = math.abs(c.at - c.mark) < c.slack, c.at - (c.ends - now) <= chargedAt
  return c.at == c.mark or (near or openedBefore) and not wasReset(c, chargedAt)
end

local function adjust(count, units, lease, chargedAt)
  for i = 1, count do
    local c = counters[i]
    read(c)
    if c.mark > 0 and holdsCharge(c, chargedAt) then
      local most = floor(MAX_DEPTH / c.weight)
      local change = min(max(units, -most), most) * c.weight
      if c.kind == TOKEN_BUCKET and lease == 0 then
        change = max(change, min(now - c.mark, 0) * c.limit) -- no more than has yet to drain
      end
      add(c, change, 0 - lease)
    end
    c.short = 0
  end
end

local function reset(count)
  for i = 1, count do
    local c = counters[i]
    local expiry = call('PEXPIRETIME', c.key)
    if expiry == -1 or expiry >= now then
      pcall('SET', resetMarker(c), int(now), 'PXAT', int(max(expiry, c.ends - 1) + c.slack))
    end
    call('DEL', c.key)
    pcall('DEL', holdPrefix .. c.key)
    read(c)
    c.short = 0
  end
end

-- describe reads one of an op's counters from the batch, into counters[i].
local function describe(i, countersAt, key)
  local limit, mark, burst, ends, kind, shadow = unpack('<ddddBB', packed, countersAt + (i - 1) * COUNTER_BYTES)
  local c = counters[i]
  if not c then
    -- A table that is made with all its fields is made once.
    c = { key = '', limit = 0, mark = 0, burst = 0, ends = 0, kind = 0, shadow = 0, weight = 0, slack = 0,
      calendar = false, used = 0, at = 0, held = 0, heldUntil = 0, exists = false, short = 0 }
    counters[i] = c
  end
  c.key, c.limit, c.mark, c.burst, c.kind, c.shadow = keys[key + i], limit, mark, burst, kind, shadow
  c.weight, c.ends = kind == TOKEN_BUCKET and 0 - ends or 1, ends < 0 and now - ends or ends
  -- A calendar window needs no slack: readWindow puts its end back.
  c.calendar, c.slack = ends > 0, ends < 0 and kind ~= TOKEN_BUCKET and min(floor(ends / -2), LONGEST_SHIFT) or 0
end

local function undoShortCut(tried, units)
  for i = 1, tried do
    local c = counters[i]
    if c.mark > 0 and call('INCRBY', c.key, int(0 - units)) == 0 and call('PEXPIRETIME', c.key) < 0 then
      call('DEL', c.key)
    end
  end
end

-- This runs an op of which the short cut has tried some counters, and returns the reply's new size.
return function(verb, count, units, lease, chargedAt, countersAt, key, size, tried)
  for i = 1, count do
    describe(i, countersAt, key)
  end
  undoShortCut(tried, units)

  local taken = 0
  if verb == TAKE then
    taken, lease = take(count, units, lease)
  elseif verb == ADJUST then
    adjust(count, units, lease, chargedAt)
  else
    reset(count)
  end

  reply[size + 1], reply[size + 2], size = taken, lease, size + 2
  for i = 1, count do
    local c = counters[i]
    reply[size + 1], reply[size + 2], reply[size + 3], reply[size + 4] = c.used, c.at, c.held, c.short
    size = size + 4
  end
  return size
end
