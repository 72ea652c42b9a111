// The rock dialect. This file is its only definition: MLIR registers the ops from it, and the Python op views,
// the effects that passes rely on and the reference page are all read from it.
//
// IRDL has no traits and no optional attributes, so each op carries them as attributes of its own:
//   rock.stage      the last stage at which the op may appear
//   rock.reads, rock.writes   the operands whose memory it touches
//   rock.pure       it has no effect but its result
//   rock.optional   its optional attributes, with their defaults; an array lists the choices, default first

irdl.dialect @rock {
  // A transform map: a signature such as "(row: 4, column: 8) -> (offset: 32)", and one line for each transform.
  // An array of maps is a stack, top first. The symbols s0, s1... stand for the op's `symbols` operands.
  irdl.attribute @map {
    %signature = irdl.base "#builtin.string"
    %transforms = irdl.base "#builtin.array"
    irdl.parameters(signature: %signature, transforms: %transforms)
  }

  // # Buffers and views

  // A flat buffer in LDS, or in each thread's registers. Its contents are undefined, again on each trip of a loop.
  // LDS buffers whose lifetimes are disjoint share space; `offset` is the byte that one was given.
  // A `synchronized` buffer lives for the whole kernel, and brings its own synchronisation.
  irdl.operation @alloc attributes {rock.stage = "loops", rock.pure,
                                    rock.optional = {offset = -1, synchronized = false}} {
    %buffer = irdl.base "!builtin.memref"
    irdl.results(buffer: %buffer)
  }

  // An endless global buffer of integers whose element i is i. It takes no memory: a load from it is arithmetic.
  irdl.operation @iota_buffer attributes {rock.stage = "threadwise", rock.pure} {
    %buffer = irdl.base "!builtin.memref"
    irdl.results(buffer: %buffer)
  }

  // A view of a buffer, or of another view, under a stack of maps.
  irdl.operation @transform attributes {rock.stage = "threadwise", rock.pure} {
    %source = irdl.base "!builtin.memref"
    %index = irdl.is index
    %view = irdl.base "!builtin.memref"
    %maps = irdl.base "#builtin.array"
    irdl.operands(source: %source, symbols: variadic %index)
    irdl.results(view: %view)
    irdl.attributes {"maps" = %maps}
  }

  // A register tile: the tile that the block's threads together hold in `registers`.
  // The maps go from (thread, register) to the tile. Each element needs a holder; AddDim and Broadcast make copies.
  irdl.operation @distribute attributes {rock.stage = "blockwise", rock.pure} {
    %registers = irdl.base "!builtin.memref"
    %tile = irdl.base "!builtin.memref"
    %maps = irdl.base "#builtin.array"
    irdl.operands(registers: %registers)
    irdl.results(tile: %tile)
    irdl.attributes {"maps" = %maps}
  }

  // # Block level

  // Copies a global tile to LDS or to a register tile, or an LDS tile to a register tile.
  // Elements with invalid coordinates read as `padding`. An `async` load lands by the next `async_wait`.
  irdl.operation @blockwise_load_tile attributes {
      rock.stage = "blockwise", rock.reads = ["source"], rock.writes = ["dest"],
      rock.optional = {padding = 0.0, cache = ["default", "stream"], async = false}} {
    %source = irdl.base "!builtin.memref"
    %dest = irdl.base "!builtin.memref"
    irdl.operands(source: %source, dest: %dest)
  }

  // Copies a register tile to LDS or to a global tile, or an LDS tile to a global tile. Elements with invalid
  // coordinates are dropped. `spare_slot` promises that no thread is still reading the part of LDS that it writes.
  irdl.operation @blockwise_store_tile attributes {
      rock.stage = "blockwise", rock.reads = ["source"], rock.writes = ["dest"],
      rock.optional = {method = ["set", "add", "max"], cache = ["default", "stream"], spare_slot = false}} {
    %source = irdl.base "!builtin.memref"
    %dest = irdl.base "!builtin.memref"
    irdl.operands(source: %source, dest: %dest)
  }

  // `dest[c...] = source[indices[c...], c...]`, from memory to registers, or from global memory to LDS. `indices` is a
  // register tile, in the distribution of `dest` if that has one, and a negative index counts from the end. An index
  // out of range, or invalid coordinates, read as `padding`; if the op is `strict`, the former gets a `check_index`,
  // with the op's `asserts` and `non_negative`. `run` promises that each aligned group of so many registers holds one
  // index, which allows vector accesses. An `async` gather to LDS lands by the next `async_wait`.
  irdl.operation @blockwise_gather attributes {
      rock.stage = "blockwise", rock.reads = ["source", "indices"], rock.writes = ["dest"],
      rock.optional = {padding = 0.0, run = 1, strict = false, asserts = false, non_negative = false,
                       async = false}} {
    %source = irdl.base "!builtin.memref"
    %indices = irdl.base "!builtin.memref"
    %dest = irdl.base "!builtin.memref"
    irdl.operands(source: %source, indices: %indices, dest: %dest)
  }

  // `dest[indices[c...], c...] = source[c...]`, or an atomic add or max: the reverse of `blockwise_gather`.
  // An element with an index out of range, or with invalid coordinates, is dropped.
  irdl.operation @blockwise_scatter attributes {
      rock.stage = "blockwise", rock.reads = ["source", "indices"], rock.writes = ["dest"],
      rock.optional = {method = ["set", "add", "max"], run = 1, strict = false, asserts = false, non_negative = false}} {
    %source = irdl.base "!builtin.memref"
    %indices = irdl.base "!builtin.memref"
    %dest = irdl.base "!builtin.memref"
    irdl.operands(source: %source, indices: %indices, dest: %dest)
  }

  // Applies `atomic` to each element of a view of global memory or of LDS, with the register tile `source`.
  // With `indices`, the view has one more axis, as for `blockwise_scatter`. `old` receives what each update found, or 0
  // where the element was dropped. All register tiles have one distribution. Only an op whose `old` is read orders
  // the thread's other accesses to global memory.
  irdl.operation @blockwise_atomic attributes {
      rock.stage = "blockwise", rock.reads = ["source", "indices", "expected"], rock.writes = ["dest", "old"],
      rock.optional = {method = ["add", "min", "max", "umin", "umax", "and", "or", "xor", "exchange",
                                 "compare_and_swap"]}} {
    %source = irdl.base "!builtin.memref"
    %dest = irdl.base "!builtin.memref"
    %old = irdl.base "!builtin.memref"
    %indices = irdl.base "!builtin.memref"
    %expected = irdl.base "!builtin.memref"
    irdl.operands(source: %source, dest: %dest, old: optional %old, indices: optional %indices,
                  expected: optional %expected)
  }

  // The block fills a flat LDS buffer with a scalar, or with repeats of a vector whose length divides the buffer's.
  irdl.operation @blockwise_fill attributes {rock.stage = "blockwise", rock.writes = ["dest"]} {
    %dest = irdl.base "!builtin.memref"
    %value = irdl.any
    irdl.operands(dest: %dest, value: %value)
  }

  // Sets each element of an integer register tile to its coordinate along `axis`.
  irdl.operation @blockwise_iota attributes {rock.stage = "blockwise", rock.writes = ["dest"]} {
    %dest = irdl.base "!builtin.memref"
    %axis = irdl.base "#builtin.integer"
    irdl.operands(dest: %dest)
    irdl.attributes {"axis" = %axis}
  }

  // C[m, n] += A[m, k] x B[k, n] on matrix cores. C is a register tile; A and B are LDS or register tiles.
  // The tile splits into `waves` along m and n, then into repeats of `instruction`, then into steps of k.
  // With `k_pack`, a lane reads that many neighbours along k at once. Swizzles, rotations and the major order are
  // the operands' own maps. A block-scaled instruction takes e8m0 scales of m x k/32 and k/32 x n, from LDS or
  // global memory. An `async` GEMM touches its operands until an `async_wait` covers it.
  // A tcgen05 instruction takes the whole tile, and both operands from LDS. It sums in tensor memory, which is added to C.
  // Its scales are in LDS, laid out for `tmem_copy_scales`. Those of NVFP4 are e4m3 with no sign, one for each 16 of k.
  // If it is `paired`, the two blocks of the cluster run it together. Each has its own A and C and all scales of B, but
  // only its half of B's columns. It must be the kernel's only one, in a loop that only loads its operands by TMA.
  irdl.operation @blockwise_gemm_accel attributes {
      rock.stage = "blockwise", rock.reads = ["a", "b", "c", "a_scale", "b_scale"], rock.writes = ["c"],
      rock.optional = {k_pack = 0, async = false, paired = false}} {
    %a = irdl.base "!builtin.memref"
    %b = irdl.base "!builtin.memref"
    %c = irdl.base "!builtin.memref"
    %a_scale = irdl.base "!builtin.memref"
    %b_scale = irdl.base "!builtin.memref"
    %instruction = irdl.base "#builtin.string"
    %waves = irdl.base "#builtin.dense_array"
    irdl.operands(a: %a, b: %b, c: %c, a_scale: optional %a_scale, b_scale: optional %b_scale)
    irdl.attributes {"instruction" = %instruction, "waves" = %waves}
  }

  // C += A x B without matrix cores. A is an LDS tile [k, m, pack], B is an LDS tile [k, n, pack], and C is a
  // register tile. Threads work in groups of 4 x 4, each on runs of `per_thread` rows and columns. C's
  // distribution says whether a group's threads lie row by row, or in quads of 2 x 2.
  // Each step of its loop takes `k_step` slices. Up to 4 at a time move to registers, and are converted to C's type.
  irdl.operation @blockwise_gemm attributes {rock.stage = "blockwise", rock.reads = ["a", "b", "c"],
                                             rock.writes = ["c"], rock.optional = {k_step = 1}} {
    %a = irdl.base "!builtin.memref"
    %b = irdl.base "!builtin.memref"
    %c = irdl.base "!builtin.memref"
    %per_thread = irdl.base "#builtin.dense_array"
    irdl.operands(a: %a, b: %b, c: %c)
    irdl.attributes {"per_thread" = %per_thread}
  }

  // Each element of the register tile `dest` receives the reduction, along `axis`, of its line in `source`.
  // `dest` has the source's shape, or length 1 along the axis, under any distribution. So has `extra`, which
  // receives the same results. `max` and `min` propagate NaN; `maxnum` and `minnum` ignore it.
  // The method "region" reduces tuples of up to three tiles: `combine` takes the members of two tuples, and yields
  // those of one. It must be associative and commutative, with `identities` as its neutral tuple.
  // With `across_cluster`, a line goes on through the tiles of all blocks in the cluster.
  irdl.operation @blockwise_broadcast_reduce attributes {
      rock.stage = "blockwise", rock.reads = ["source", "source1", "source2"],
      rock.writes = ["dest", "dest1", "dest2", "extra", "extra1", "extra2"],
      rock.optional = {method = ["sum", "product", "max", "min", "maxnum", "minnum", "region"], identities = [],
                       across_cluster = false}} {
    %source = irdl.base "!builtin.memref"
    %source1 = irdl.base "!builtin.memref"
    %source2 = irdl.base "!builtin.memref"
    %dest = irdl.base "!builtin.memref"
    %dest1 = irdl.base "!builtin.memref"
    %dest2 = irdl.base "!builtin.memref"
    %extra = irdl.base "!builtin.memref"
    %extra1 = irdl.base "!builtin.memref"
    %extra2 = irdl.base "!builtin.memref"
    %axis = irdl.base "#builtin.integer"
    %combine = irdl.region
    irdl.operands(source: %source, dest: %dest, extra: optional %extra,
                  source1: optional %source1, dest1: optional %dest1, extra1: optional %extra1,
                  source2: optional %source2, dest2: optional %dest2, extra2: optional %extra2)
    irdl.attributes {"axis" = %axis}
    irdl.regions(combine: %combine)
  }

  // Copies a register tile to one with another distribution: within each thread, by shuffles, or through LDS.
  // An axis of length 1 in `source` broadcasts.
  irdl.operation @convert_layout attributes {rock.stage = "blockwise", rock.reads = ["source"], rock.writes = ["dest"]} {
    %source = irdl.base "!builtin.memref"
    %dest = irdl.base "!builtin.memref"
    irdl.operands(source: %source, dest: %dest)
  }

  // Runs its body for each step from 0 up to `count`. The channels in it may load ahead of their step.
  irdl.operation @pipelined_loop attributes {rock.stage = "blockwise"} {
    %index = irdl.is index
    %body = irdl.region(%index) with size 1
    irdl.operands(count: %index)
    irdl.regions(body: %body)
  }

  // Loads and gathers that may run early, into a ring of up to `depth` copies of their LDS buffers. A copy is released after
  // its last reader. The buffers are allocated beside the channel, and nothing else writes them or the sources.
  // The lowering takes the best `mechanism` that the arch and the views allow, up to the one named here:
  // "tma", then "async" (cp.async, or direct-to-LDS), then "registers". Channels that name one `ring` share it.
  // TMA multicasts a tile whose view, and the loops around it, depend on the block id only through its cluster's.
  irdl.operation @channel attributes {
      rock.stage = "blockwise", rock.optional = {mechanism = ["best", "tma", "async", "registers"], ring = ""}} {
    %depth = irdl.base "#builtin.integer"
    %loads = irdl.region() with size 1
    irdl.attributes {"depth" = %depth}
    irdl.regions(loads: %loads)
  }

  // # Thread level

  // Reads the one element of a view of global memory or of LDS, or gives `padding` if its coordinates are invalid.
  // Threads that agree on the view agree on the result. If the kernel never writes that array, a channel that depends on
  // the result can still run ahead, and a producer warpgroup reads it for itself.
  irdl.operation @load_scalar attributes {rock.stage = "threadwise", rock.reads = ["source"],
                                          rock.optional = {padding = 0.0}} {
    %source = irdl.base "!builtin.memref"
    %value = irdl.any
    irdl.operands(source: %source)
    irdl.results(value: %value)
  }

  // `dest[i] = source[indices..., i]`, with the widest accesses that the maps allow. `dest` is registers.
  // Elements with invalid coordinates read as `padding`.
  irdl.operation @threadwise_read_into attributes {
      rock.stage = "threadwise", rock.reads = ["source"], rock.writes = ["dest"],
      rock.optional = {padding = 0.0, cache = ["default", "stream"]}} {
    %source = irdl.base "!builtin.memref"
    %dest = irdl.base "!builtin.memref"
    %index = irdl.is index
    irdl.operands(source: %source, dest: %dest, indices: variadic %index)
  }

  // `dest[indices..., i] = source[i]`, or an atomic add or max. Elements with invalid coordinates are dropped.
  // `spare_slot` is as for `blockwise_store_tile`.
  irdl.operation @threadwise_write_all attributes {
      rock.stage = "threadwise", rock.reads = ["source"], rock.writes = ["dest"],
      rock.optional = {method = ["set", "add", "max"], cache = ["default", "stream"], spare_slot = false}} {
    %source = irdl.base "!builtin.memref"
    %dest = irdl.base "!builtin.memref"
    %index = irdl.is index
    irdl.operands(source: %source, dest: %dest, indices: variadic %index)
  }

  // Starts `dest[indices..., i] = source[indices..., i]` from global memory to LDS, in accesses of `width`
  // elements. Invalid elements become zero. On AMD, the lanes of a wave must write neighbouring addresses.
  irdl.operation @threadwise_copy_async attributes {rock.stage = "threadwise", rock.reads = ["source"],
                                                    rock.writes = ["dest"]} {
    %source = irdl.base "!builtin.memref"
    %dest = irdl.base "!builtin.memref"
    %index = irdl.is index
    %width = irdl.base "#builtin.integer"
    irdl.operands(source: %source, dest: %dest, indices: variadic %index)
    irdl.attributes {"width" = %width}
  }

  // One thread fills a flat buffer with a scalar, or with repeats of a vector whose length divides the buffer's.
  irdl.operation @fill attributes {rock.stage = "threadwise", rock.writes = ["dest"]} {
    %dest = irdl.base "!builtin.memref"
    %value = irdl.any
    irdl.operands(dest: %dest, value: %value)
  }

  // `c[m, n] += a[k, m, p] * b[k, n, p]`, on views of registers, with fused multiply-adds.
  irdl.operation @threadwise_gemm attributes {rock.stage = "threadwise", rock.reads = ["a", "b", "c"],
                                              rock.writes = ["c"]} {
    %a = irdl.base "!builtin.memref"
    %b = irdl.base "!builtin.memref"
    %c = irdl.base "!builtin.memref"
    irdl.operands(a: %a, b: %b, c: %c)
  }

  // One MFMA, WMMA, mma.sync or wgmma. Each operand is the thread's fragment in registers, but wgmma takes B as
  // an LDS tile [n, k], and can take A as one of [m, k]. A scale is one register.
  irdl.operation @threadwise_gemm_accel attributes {
      rock.stage = "threadwise", rock.reads = ["a", "b", "c", "a_scale", "b_scale"], rock.writes = ["c"]} {
    %a = irdl.base "!builtin.memref"
    %b = irdl.base "!builtin.memref"
    %c = irdl.base "!builtin.memref"
    %a_scale = irdl.base "!builtin.memref"
    %b_scale = irdl.base "!builtin.memref"
    %instruction = irdl.base "#builtin.string"
    irdl.operands(a: %a, b: %b, c: %c, a_scale: optional %a_scale, b_scale: optional %b_scale)
    irdl.attributes {"instruction" = %instruction}
  }

  // A rectangular loop, from 0 up to `bounds` by `strides`, that drives each of `stacks`. A stack's upper
  // coordinates are its share of `starts` plus the loop's; an empty stack passes them through. The body receives
  // the lower coordinates of each stack, then whether each is valid. A loop that is not `rolled` is unrolled.
  // With `index_differences`, what does not change is computed ahead of the loop, and each trip adds a difference.
  irdl.operation @transforming_for attributes {rock.stage = "threadwise",
                                               rock.optional = {rolled = false, index_differences = false}} {
    %index = irdl.is index
    %stacks = irdl.base "#builtin.array"
    %bounds = irdl.base "#builtin.dense_array"
    %strides = irdl.base "#builtin.dense_array"
    %body = irdl.region with size 1
    irdl.operands(starts: variadic %index, symbols: variadic %index)
    irdl.attributes {"stacks" = %stacks, "bounds" = %bounds, "strides" = %strides}
    irdl.regions(body: %body)
  }

  // Reads a scalar or a vector from a flat buffer, unchecked. A vector in LDS is aligned to its size.
  irdl.operation @in_bounds_load attributes {rock.stage = "threadwise", rock.reads = ["source"]} {
    %source = irdl.base "!builtin.memref"
    %offset = irdl.is index
    %value = irdl.any
    irdl.operands(source: %source, offset: %offset)
    irdl.results(value: %value)
  }

  // Writes a scalar or a vector to a flat buffer, unchecked. A vector in LDS is aligned to its size.
  irdl.operation @in_bounds_store attributes {rock.stage = "threadwise", rock.writes = ["dest"]} {
    %value = irdl.any
    %dest = irdl.base "!builtin.memref"
    %offset = irdl.is index
    irdl.operands(value: %value, dest: %dest, offset: %offset)
  }

  // Reads a scalar or an aligned vector from a flat buffer if `valid` holds, and gives `padding` otherwise.
  irdl.operation @global_load attributes {rock.stage = "threadwise", rock.reads = ["source"],
                                          rock.optional = {padding = 0.0, cache = ["default", "stream"]}} {
    %source = irdl.base "!builtin.memref"
    %offset = irdl.is index
    %valid = irdl.is i1
    %value = irdl.any
    irdl.operands(source: %source, offset: %offset, valid: %valid)
    irdl.results(value: %value)
  }

  // Writes a scalar or an aligned vector to a flat buffer if `valid` holds, or adds it or takes the max atomically.
  irdl.operation @global_store attributes {
      rock.stage = "threadwise", rock.writes = ["dest"],
      rock.optional = {method = ["set", "add", "max"], cache = ["default", "stream"]}} {
    %value = irdl.any
    %dest = irdl.base "!builtin.memref"
    %offset = irdl.is index
    %valid = irdl.is i1
    irdl.operands(value: %value, dest: %dest, offset: %offset, valid: %valid)
  }

  // The simulator reports an out-of-bounds fault unless `-length <= index < length`, or if `non_negative`, unless
  // `0 <= index < length`. On a GPU that is a device-side assertion if the op `asserts`, and otherwise no code at all.
  // Nothing is checked where `valid` is false.
  irdl.operation @check_index attributes {
      rock.stage = "target", rock.optional = {asserts = false, non_negative = false}} {
    %index = irdl.is i64
    %length = irdl.is index
    %valid = irdl.is i1
    irdl.operands(index: %index, length: %length, valid: optional %valid)
  }

  // # Synchronisation

  // Waits for the other threads of `scope`, and orders LDS accesses among them; with `global`, those to global
  // memory too. "block" leaves out a producer warpgroup; "cluster" is every thread of every block in the cluster.
  // A `relaxed` one orders only what an `async_fence` ahead of it has fenced, and costs a cluster far less.
  irdl.operation @lds_barrier attributes {rock.stage = "loops",
                                          rock.optional = {scope = ["block", "wave", "cluster"], global = false,
                                                           relaxed = false}} {
  }

  // Closes this thread's group of asynchronous work of one kind: copies to LDS, TMA stores, or matrix instructions.
  irdl.operation @async_commit attributes {rock.stage = "loops", rock.optional = {kind = ["copy", "store", "gemm"]}} {
  }

  // Waits until at most `pending` of this thread's groups of that kind are unfinished.
  irdl.operation @async_wait attributes {rock.stage = "loops",
                                         rock.optional = {kind = ["copy", "store", "gemm"], pending = 0}} {
  }

  // Shows this thread's earlier writes to the asynchronous units: those to LDS, to a matrix instruction's
  // registers, or to new mbarriers.
  irdl.operation @async_fence attributes {rock.stage = "loops", rock.optional = {kind = ["lds", "gemm", "mbarrier"]}} {
  }

  // Gives back its operand. No later compiler may move the vector's producers or users across it, which keeps
  // ordinary instructions off the registers of an asynchronous one.
  irdl.operation @pin attributes {rock.stage = "loops"} {
    %vector = irdl.base "!builtin.vector"
    irdl.operands(value: %vector)
    irdl.results(pinned: %vector)
  }

  // Sets up `barriers[index]`, so that each of its phases takes `count` arrivals.
  irdl.operation @mbarrier_init attributes {rock.stage = "loops", rock.writes = ["barriers"]} {
    %barriers = irdl.base "!builtin.memref"
    %index = irdl.is index
    %count = irdl.base "#builtin.integer"
    irdl.operands(barriers: %barriers, index: %index)
    irdl.attributes {"count" = %count}
  }

  // Arrives at `barriers[index]`, of this block or of the cluster's block `rank`.
  // The phase then also waits for `bytes` more from TMA.
  irdl.operation @mbarrier_arrive attributes {rock.stage = "loops", rock.writes = ["barriers"],
                                              rock.optional = {bytes = 0}} {
    %barriers = irdl.base "!builtin.memref"
    %index = irdl.is index
    irdl.operands(barriers: %barriers, index: %index, rank: optional %index)
  }

  // Waits until the phase of `barriers[index]` with this parity has ended.
  irdl.operation @mbarrier_wait attributes {rock.stage = "loops", rock.reads = ["barriers"]} {
    %barriers = irdl.base "!builtin.memref"
    %index = irdl.is index
    irdl.operands(barriers: %barriers, index: %index, parity: %index)
  }

  // Waits until the launch ahead in the stream has ended, and lets the next one start setting up.
  // A kernel that holds this op is launched early, so every thread must pass it before it touches global memory.
  irdl.operation @await_launch attributes {rock.stage = "loops"} {
  }

  // Sets the wave's priority among those that share its matrix core. No instruction is moved across it. Ahead of a raise
  // the wave waits for its reads of LDS, so that it never holds the priority while it stalls.
  irdl.operation @set_priority attributes {rock.stage = "loops"} {
    %level = irdl.base "#builtin.integer"
    irdl.attributes {"level" = %level}
  }

  // True in one lane of the wave, and always the same one.
  irdl.operation @elect attributes {rock.stage = "loops", rock.pure} {
    %flag = irdl.is i1
    irdl.results(is_elected: %flag)
  }

  // Changes the warpgroup's registers per thread to `count`, by giving some up or by waiting for more.
  irdl.operation @set_registers attributes {rock.stage = "loops", rock.optional = {action = ["decrease", "increase"]}} {
    %count = irdl.base "#builtin.integer"
    irdl.attributes {"count" = %count}
  }

  // # Instructions

  // One matrix instruction on values. An operand in LDS is a descriptor, and may be `mn_major`.
  irdl.operation @mma attributes {rock.stage = "loops", rock.optional = {a_mn_major = false, b_mn_major = false}} {
    %a = irdl.any
    %b = irdl.any
    %c = irdl.base "!builtin.vector"
    %scale = irdl.base "!builtin.vector"
    %instruction = irdl.base "#builtin.string"
    irdl.operands(a: %a, b: %b, c: %c, a_scale: optional %scale, b_scale: optional %scale)
    irdl.results(d: %c)
    irdl.attributes {"instruction" = %instruction}
  }

  // Updates one element of a flat buffer in global memory or in LDS atomically, and gives what it found there.
  // `min` and `max` propagate NaN. `compare_and_swap` stores the value if it finds the bits of `expected`.
  // An `ordered` update acquires and releases, for the whole device.
  irdl.operation @atomic attributes {
      rock.stage = "loops", rock.writes = ["dest"],
      rock.optional = {method = ["add", "min", "max", "umin", "umax", "and", "or", "xor", "exchange",
                                 "compare_and_swap"], ordered = false}} {
    %value = irdl.any
    %dest = irdl.base "!builtin.memref"
    %offset = irdl.is index
    irdl.operands(value: %value, dest: %dest, offset: %offset, expected: optional %value)
    irdl.results(old: %value)
  }

  // Reads a scalar or an aligned vector from a global array through an AMD buffer descriptor, or zeros if `valid` does
  // not hold. The mask becomes an offset out of range, so it needs no branch. The array must have a `max_bytes`.
  // The position is `offset + shift`. Neither is negative in a valid access, and a wave agrees on `shift`.
  irdl.operation @buffer_load attributes {rock.stage = "loops", rock.reads = ["source"],
                                          rock.optional = {cache = ["default", "stream"]}} {
    %source = irdl.base "!builtin.memref"
    %offset = irdl.is index
    %valid = irdl.is i1
    %value = irdl.any
    irdl.operands(source: %source, offset: %offset, shift: %offset, valid: %valid)
    irdl.results(value: %value)
  }

  // The reverse of `buffer_load`. It writes nothing if `valid` does not hold.
  irdl.operation @buffer_store attributes {rock.stage = "loops", rock.writes = ["dest"],
                                           rock.optional = {cache = ["default", "stream"]}} {
    %value = irdl.any
    %dest = irdl.base "!builtin.memref"
    %offset = irdl.is index
    %valid = irdl.is i1
    irdl.operands(value: %value, dest: %dest, offset: %offset, shift: %offset, valid: %valid)
  }

  // Describes to wgmma or tcgen05 the tile that starts `chunks` of 16 bytes into an LDS buffer. The attributes are in bytes.
  irdl.operation @matrix_descriptor attributes {rock.stage = "loops", rock.pure} {
    %source = irdl.base "!builtin.memref"
    %chunks = irdl.is index
    %descriptor = irdl.is i64
    %swizzle = irdl.base "#builtin.integer"
    %leading = irdl.base "#builtin.integer"
    %stride = irdl.base "#builtin.integer"
    irdl.operands(source: %source, chunks: %chunks)
    irdl.results(descriptor: %descriptor)
    irdl.attributes {"swizzle" = %swizzle, "leading" = %leading, "stride" = %stride}
  }

  // A wave reads LDS together, each lane giving the offset of one row: ldmatrix, or AMD's transposing read.
  irdl.operation @matrix_load attributes {rock.stage = "loops", rock.reads = ["source"],
                                          rock.optional = {transposed = false}} {
    %source = irdl.base "!builtin.memref"
    %offset = irdl.is index
    %value = irdl.base "!builtin.vector"
    irdl.operands(source: %source, offset: %offset)
    irdl.results(value: %value)
  }

  // The reverse of `matrix_load`: stmatrix.
  irdl.operation @matrix_store attributes {rock.stage = "loops", rock.writes = ["dest"],
                                           rock.optional = {transposed = false}} {
    %value = irdl.base "!builtin.vector"
    %dest = irdl.base "!builtin.memref"
    %offset = irdl.is index
    irdl.operands(value: %value, dest: %dest, offset: %offset)
  }

  // Writes a vector to the LDS of the cluster's block `rank`, which must have started and not left.
  irdl.operation @peer_store attributes {rock.stage = "loops", rock.writes = ["dest"]} {
    %value = irdl.base "!builtin.vector"
    %dest = irdl.base "!builtin.memref"
    %index = irdl.is index
    irdl.operands(value: %value, dest: %dest, offset: %index, rank: %index)
  }

  // Starts one copy of `width` elements from global memory to LDS, or of zeros if `valid` does not hold.
  // With a `shift`, it goes through a buffer descriptor, as `buffer_load` does.
  irdl.operation @async_copy attributes {rock.stage = "loops", rock.reads = ["source"], rock.writes = ["dest"]} {
    %source = irdl.base "!builtin.memref"
    %dest = irdl.base "!builtin.memref"
    %index = irdl.is index
    %valid = irdl.is i1
    %width = irdl.base "#builtin.integer"
    irdl.operands(source: %source, source_offset: %index, dest: %dest, dest_offset: %index, valid: %valid,
                  shift: optional %index)
    irdl.attributes {"width" = %width}
  }

  // Starts a TMA copy of one box to LDS, and credits its bytes to `barriers[index]`.
  // With `multicast`, both happen in every block of the cluster. Coordinates run from the contiguous axis outwards.
  // If it is `paired`, the bytes are credited in the first block of the pair, wherever the box lands.
  // With `im2col`, the tensor map has `traversals`, and the coordinates are followed by an offset for each of those.
  irdl.operation @tma_load attributes {rock.stage = "loops", rock.writes = ["dest", "barriers"],
                                       rock.optional = {multicast = false, paired = false, im2col = false}} {
    %tensor_map = irdl.is !llvm.ptr
    %dest = irdl.base "!builtin.memref"
    %barriers = irdl.base "!builtin.memref"
    %index = irdl.is index
    irdl.operands(tensor_map: %tensor_map, dest: %dest, offset: %index, barriers: %barriers, index: %index,
                  coordinates: variadic %index)
  }

  // Starts a TMA copy of one box from LDS.
  irdl.operation @tma_store attributes {rock.stage = "loops", rock.reads = ["source"]} {
    %tensor_map = irdl.is !llvm.ptr
    %source = irdl.base "!builtin.memref"
    %index = irdl.is index
    irdl.operands(tensor_map: %tensor_map, source: %source, offset: %index, coordinates: variadic %index)
  }

  // Fetches a tensor map ahead of its first use.
  irdl.operation @tma_prefetch attributes {rock.stage = "loops"} {
    %tensor_map = irdl.is !llvm.ptr
    irdl.operands(tensor_map: %tensor_map)
  }

  // # Tensor memory

  // A whole wave takes `columns` of the block's tensor memory, and writes their address to `dest[0]` in LDS.
  // An address is `lane * 65536 + column`, with 128 lanes. A block allocates only once.
  // If it is `paired`, a wave of each of the cluster's two blocks does so, after a barrier of the cluster. All ops that have
  // this attribute must then have it. The first block issues the products and copies, which act in both.
  irdl.operation @tmem_alloc attributes {rock.stage = "loops", rock.writes = ["dest"], rock.optional = {paired = false}} {
    %dest = irdl.base "!builtin.memref"
    %columns = irdl.base "#builtin.integer"
    irdl.operands(dest: %dest)
    irdl.attributes {"columns" = %columns}
  }

  // A whole wave gives the columns back, which must happen before the block ends.
  irdl.operation @tmem_free attributes {rock.stage = "loops", rock.optional = {paired = false}} {
    %address = irdl.is index
    %columns = irdl.base "#builtin.integer"
    irdl.operands(address: %address)
    irdl.attributes {"columns" = %columns}
  }

  // One thread starts a tcgen05 instruction on LDS tiles [m, k] and [n, k]. The product goes to tensor memory, and is
  // added to what is there if `adds` holds. A block-scaled one takes the addresses of the `scales` of a and of b, and
  // reads each of their words from `scale_byte` on. In a pair, b has half of its n lines.
  irdl.operation @tmem_gemm attributes {rock.stage = "threadwise", rock.reads = ["a", "b"],
                                        rock.optional = {scale_byte = 0, paired = false}} {
    %a = irdl.base "!builtin.memref"
    %b = irdl.base "!builtin.memref"
    %address = irdl.is index
    %adds = irdl.is i1
    %instruction = irdl.base "#builtin.string"
    irdl.operands(a: %a, b: %b, address: %address, adds: %adds, scales: variadic %address)
    irdl.attributes {"instruction" = %instruction}
  }

  // The same on descriptors, of which each may be `mn_major`.
  irdl.operation @tmem_mma attributes {
      rock.stage = "loops", rock.optional = {a_mn_major = false, b_mn_major = false, scale_byte = 0, paired = false}} {
    %descriptor = irdl.is i64
    %address = irdl.is index
    %adds = irdl.is i1
    %instruction = irdl.base "#builtin.string"
    irdl.operands(a: %descriptor, b: %descriptor, address: %address, adds: %adds, scales: variadic %address)
    irdl.attributes {"instruction" = %instruction}
  }

  // One thread starts to copy the scales of 128 lines and 4 blocks of k from LDS to 4 columns, in order with its products.
  // Scale s of line r must lie at byte `16 * (r % 32) + 4 * (r / 32) + s` of the 512.
  irdl.operation @tmem_copy_scales attributes {rock.stage = "threadwise", rock.reads = ["source"],
                                               rock.optional = {paired = false}} {
    %source = irdl.base "!builtin.memref"
    %address = irdl.is index
    irdl.operands(source: %source, address: %address)
  }

  // The same on a descriptor, of 32 lines of 16 bytes. Each line goes to one lane in every quarter of the lanes.
  irdl.operation @tmem_copy attributes {rock.stage = "loops", rock.optional = {paired = false}} {
    %descriptor = irdl.is i64
    %address = irdl.is index
    irdl.operands(source: %descriptor, address: %address)
  }

  // Arrives at `barriers[index]` once all the tcgen05 instructions that this thread has started have ended.
  // With `multicast` it arrives in every block of the cluster.
  irdl.operation @tmem_commit attributes {rock.stage = "loops", rock.writes = ["barriers"],
                                          rock.optional = {multicast = false, paired = false}} {
    %barriers = irdl.base "!builtin.memref"
    %index = irdl.is index
    irdl.operands(barriers: %barriers, index: %index)
  }

  // A whole wave starts to load 16 lanes, and 8 columns for every 4 elements, in the layout of mma.sync's accumulator.
  // Wave w reaches only the 32 lanes from `32 * (w % 4)`.
  irdl.operation @tmem_load attributes {rock.stage = "loops"} {
    %address = irdl.is index
    %value = irdl.base "!builtin.vector"
    irdl.operands(address: %address)
    irdl.results(value: %value)
  }

  // Waits for the wave's loads from tensor memory.
  irdl.operation @tmem_wait attributes {rock.stage = "loops"} {
  }

  // A barrier or an mbarrier orders accesses to tensor memory only with such a fence `before` it and one `after` it.
  // A commit includes the first.
  irdl.operation @tmem_fence attributes {rock.stage = "loops", rock.optional = {kind = ["before", "after"]}} {
  }
}
