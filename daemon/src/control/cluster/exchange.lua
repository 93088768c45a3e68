-- One node's turn: it reports its demand, and takes its leases. See protocol.rs for the messages,
-- and lease.rs for the node's half of the timing.
--
-- The split is max-min fair. Each turn moves only the caller, against sums over all the others, so
-- its cost does not grow with the cluster. A share is given out only once its last holder has
-- reported that it let go, so the total holds at every step.

local WHOLE = 1e9
-- The fallbacks of all members. The rest is for nodes that start while Redis is away.
local POOL = 0.96 * WHOLE
local LEAST_POOL = 0.02 * WHOLE
-- The floors of all members.
local FLOORS = WHOLE / 32
local SILENT_AFTER_MS, LEASE_MS, LAPSED_AFTER_MS = 2500, 3000, 3500
-- In a new Redis nothing is raised until the nodes that are running have had time to call.
local FIRST_CALM_MS = 1250
-- No call for this long means that Redis or its clock stood still.
local LONGEST_GAP_MS = 1500
local LONGEST_STEP_MS = 10000
local HEAVY_FOR_MS, MAX_HEAVY_KEYS, TOKEN_WRAP = 2000, 1024, 2 ^ 46

-- A claim, and what it wants in place of a demand.
local TERMS, WANT, BOOKED, FALLBACK = 1, 2, 3, 4
local HUNGRY, SILENT = -1, -2
-- The sums over the claims to one rate.
local MEMBERS, ALL_TERMS, ALL_BOOKED, ALL_FALLBACKS, LIVE, ALL_HUNGRY, ALL_DEMANDS, RESERVED, RESERVED_FALLBACKS =
  1, 2, 3, 4, 5, 6, 7, 8, 9

local state_key, deadlines, request = KEYS[1], KEYS[2], cjson.decode(ARGV[1])
local min, max, floor = math.min, math.max, math.floor

local function load(field)
  local packed = redis.call('HGET', state_key, field)
  return packed and cmsgpack.unpack(packed) or nil
end

local function save(field, value)
  redis.call('HSET', state_key, field, cmsgpack.pack(value))
end

local time = redis.call('TIME')
local time_ms = time[1] * 1000 + floor(time[2] / 1000)
local state = load('state')
local is_stranger = request.epoch ~= 0 and request.epoch ~= (state and state.epoch)
if is_stranger and not request.roster and not request.leaves then
  return cjson.encode({ wants_roster = true })
end
if not state then
  redis.call('DEL', state_key, deadlines)
  state = { epoch = time_ms, time_ms = time_ms, now = 0, calm_until = FIRST_CALM_MS, version = 1, sums = {} }
end

-- Its own clock, which never steps back.
local gap_ms = time_ms - state.time_ms
state.now, state.time_ms = state.now + min(max(gap_ms, 0), LONGEST_STEP_MS), time_ms
local now = state.now
if gap_ms < 0 or gap_ms > LONGEST_GAP_MS then
  state.calm_until = now + LEASE_MS
end

local roster
local function read_roster()
  roster = roster or load('roster') or {}
  return roster
end

local first_version = state.version
local function enrol(id, entry)
  read_roster()[id], state.version = entry, first_version + 1
end

local function count(lease, claim, sign)
  local sums, want = state.sums[lease] or { 0, 0, 0, 0, 0, 0, 0, 0, 0 }, claim[WANT]
  sums[MEMBERS] = sums[MEMBERS] + sign
  sums[ALL_TERMS] = sums[ALL_TERMS] + sign * claim[TERMS]
  sums[ALL_BOOKED] = sums[ALL_BOOKED] + sign * claim[BOOKED]
  sums[ALL_FALLBACKS] = sums[ALL_FALLBACKS] + sign * claim[FALLBACK]
  if want == SILENT then
    sums[RESERVED] = sums[RESERVED] + sign * claim[BOOKED]
    sums[RESERVED_FALLBACKS] = sums[RESERVED_FALLBACKS] + sign * claim[FALLBACK]
  else
    sums[LIVE] = sums[LIVE] + sign
    sums[ALL_HUNGRY] = sums[ALL_HUNGRY] + (want == HUNGRY and sign or 0)
    sums[ALL_DEMANDS] = sums[ALL_DEMANDS] + sign * max(want, 0)
  end
  state.sums[lease] = sums[MEMBERS] > 0 and sums or nil
end

-- Takes a member's claims out of the sums.
local function withdraw(id)
  local member = load('member ' .. id)
  for lease, claim in pairs(member and member.claims or {}) do
    count(lease, claim, -1)
  end
  return member
end

local function forget(id)
  for lease in pairs((withdraw(id) or { claims = {} }).claims) do
    if not state.sums[lease] then
      redis.call('HDEL', state_key, 'usage ' .. lease)
    end
  end
  redis.call('HDEL', state_key, 'member ' .. id)
  redis.call('ZREM', deadlines, id)
  enrol(id, nil)
end

local function forget_silent(name)
  for id, entry in pairs(read_roster()) do
    if entry.name == name and entry.is_silent and id ~= request.id then
      forget(id)
    end
  end
end

-- It may still be sending: at its share until its lease has lapsed, and then at its fallback.
local function reserve_for(id, member)
  local has_lapsed = now >= member.seen + LAPSED_AFTER_MS
  for lease, claim in pairs(member.claims) do
    claim[WANT], claim[BOOKED] = SILENT, max(has_lapsed and 0 or claim[BOOKED], claim[FALLBACK])
    count(lease, claim, 1)
  end
  if not member.is_silent then
    member.is_silent = true
    enrol(id, { name = member.name, is_silent = true })
  end
  save('member ' .. id, member)
  redis.call('ZADD', deadlines, member.seen + (has_lapsed and member.forget_after_ms or LAPSED_AFTER_MS), id)
end

local function review_silent_members()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', deadlines, '-inf', now)) do
    local member = id ~= request.id and load('member ' .. id)
    if member and member.is_silent and now >= member.seen + member.forget_after_ms then
      forget(id)
    elseif member then
      reserve_for(id, withdraw(id))
    end
  end
  for _, name in ipairs(request.forget) do
    forget_silent(name)
  end
end

-- Redis has lost its state. The members that the caller knew have fallbacks like its own.
local function restore_members()
  for id, entry in pairs(request.roster) do
    if id ~= request.id and not read_roster()[id] then
      local member = { name = entry.name, seen = now - LAPSED_AFTER_MS, forget_after_ms = request.forget_after_ms, claims = {} }
      for lease, asked in pairs(request.claims) do
        member.claims[lease] = { asked[1], SILENT, 0, asked[4] }
      end
      reserve_for(id, member)
      state.calm_until = max(state.calm_until, now + LEASE_MS)
    end
  end
end

-- `sums` are without the caller. Returns what it wants, and its max-min share of `available`.
local function fair_share(sums, available, demand)
  local live, left = sums[LIVE] + 1, available - sums[ALL_DEMANDS]
  local level = max(left / (sums[ALL_HUNGRY] + 1), available / live)
  demand = floor(max(demand, FLOORS / live))
  if demand >= level then
    return HUNGRY, level
  end
  return demand, demand + (sums[ALL_HUNGRY] == 0 and max(left - demand, 0) / live or 0)
end

local function grant(lease, terms, demand, held, held_fallback)
  local sums = state.sums[lease] or { 0, 0, 0, 0, 0, 0, 0, 0, 0 }
  local members, live = sums[MEMBERS] + 1, sums[LIVE] + 1
  local expected = max(members, request.expected_nodes)
  local for_absent = POOL * (expected - members) / expected
  local fallback = min(
    max(POOL - sums[RESERVED_FALLBACKS] - for_absent, LEAST_POOL) / live,
    max(POOL - sums[ALL_FALLBACKS] - for_absent, held_fallback))

  local available = max(WHOLE - sums[RESERVED] - for_absent, LEAST_POOL)
  local is_per_key, want, share = demand < 0, 0, available
  if not is_per_key then
    want, share = fair_share(sums, available, demand)
    share = min(share, max(WHOLE - sums[ALL_BOOKED] - for_absent, held))
  end
  -- Without a majority, the others may be sharing the same rate through another master.
  if 2 * live <= expected then
    share = min(share, fallback)
  end
  if now < state.calm_until then
    share = min(share, held)
  end
  local given = { share = floor(share), fallback = floor(fallback), members = members }
  given.is_disputed = sums[ALL_TERMS] ~= terms * (members - 1)
  return given, { terms, want, is_per_key and 0 or max(given.share, held), max(given.fallback, held_fallback) }
end

-- Adds the caller's usage of one rule's heavy keys, and returns that of all nodes.
local function pool_usage(lease, usage)
  local SINCE, TOKENS, HEAVY_UNTIL, WEIGHT = 1, 2, 3, 4
  local keys, kept, totals = load('usage ' .. lease) or {}, {}, {}
  for key, used in pairs(usage) do
    local entry = keys[key] or (used[2] and { now, 0 })
    if entry then
      entry[TOKENS] = (entry[TOKENS] + used[1]) % TOKEN_WRAP
      if used[2] then
        entry[HEAVY_UNTIL], entry[WEIGHT] = now + HEAVY_FOR_MS, used[1]
      end
      keys[key] = entry
    end
  end
  for key, entry in pairs(keys) do
    kept[#kept + 1] = entry[HEAVY_UNTIL] > now and key or nil
  end
  if #kept > MAX_HEAVY_KEYS then
    table.sort(kept, function(one, other) return keys[one][WEIGHT] > keys[other][WEIGHT] end)
  end
  local heaviest = {}
  for rank = 1, min(#kept, MAX_HEAVY_KEYS) do
    local key = kept[rank]
    heaviest[key], totals[key] = keys[key], { keys[key][SINCE], keys[key][TOKENS] }
  end
  save('usage ' .. lease, heaviest)
  return totals
end

local function holdings()
  local all = {}
  for id in pairs(read_roster()) do
    for lease, claim in pairs(load('member ' .. id).claims) do
      all[lease] = all[lease] or {}
      all[lease][id] = { claim[TERMS], claim[BOOKED] }
    end
  end
  return all
end

local reply = { epoch = state.epoch, grants = {}, usage = {} }
review_silent_members()
if request.leaves then
  forget(request.id)
else
  if is_stranger then
    restore_members()
  end
  local earlier = withdraw(request.id)
  if not earlier then
    -- It is the same machine after a reboot.
    forget_silent(request.name)
  end
  if not earlier or earlier.is_silent or earlier.name ~= request.name then
    enrol(request.id, { name = request.name, is_silent = false })
  end
  local member = { name = request.name, seen = now, forget_after_ms = request.forget_after_ms, claims = {} }
  for lease, asked in pairs(request.claims) do
    reply.grants[lease], member.claims[lease] = grant(lease, asked[1], asked[2], asked[3], asked[4])
    count(lease, member.claims[lease], 1)
  end
  for lease, usage in pairs(request.usage) do
    reply.usage[lease] = pool_usage(lease, usage)
  end
  save('member ' .. request.id, member)
  redis.call('ZADD', deadlines, now + SILENT_AFTER_MS, request.id)
  reply.holdings = request.wants_holdings and holdings() or nil
end

if state.version ~= first_version then
  save('roster', roster)
end
save('state', state)
if request.leaves and not next(roster) then
  redis.call('DEL', state_key, deadlines)
end
reply.roster_version = state.version
if request.roster_version ~= state.version or request.epoch ~= state.epoch then
  reply.roster = read_roster()
end
return cjson.encode(reply)
