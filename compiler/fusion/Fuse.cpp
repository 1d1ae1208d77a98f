// `layer-fuse`: turns each program's tensor ops into loop nests over buffers.

#include "compiler/fusion/FusionGroups.h"
#include "compiler/fusion/FusionPasses.h"
#include "compiler/fusion/Materialization.h"

using onnxc::kernel::Index;
using onnxc::kernel::Indices;
using onnxc::layer::getShape;

namespace onnxc {

#define GEN_PASS_DEF_LAYERFUSE
#include "compiler/fusion/FusionPasses.h.inc"

namespace {

MemRefType getBufferType(Type tensor) {
  auto type = cast<ShapedType>(tensor);
  Type element = type.getElementType();
  return MemRefType::get(type.getShape(),
                         element.isInteger(1) ? IntegerType::get(type.getContext(), 8) : element);
}

void replaceGlobal(layer::GlobalOp global) {
  OpBuilder(global).create<kernel::GlobalOp>(global.getLoc(), global.getSymName(),
                                             getBufferType(global.getType()), global.getInfo(),
                                             nullptr, nullptr);
  global.erase();
}

/// Makes every non-splat constant a global, shared by all programs.
void hoistConstants(ModuleOp module) {
  SymbolTable symbols(module);
  DenseMap<Attribute, StringAttr> names;
  module.walk([&](layer::ConstantOp constant) {
    if (constant.getValue().isSplat()) return;
    OpBuilder builder(constant);
    StringAttr& name = names[constant.getValue()];
    if (!name) {
      OpBuilder detached(module.getContext());
      NamedAttrList attributes;
      attributes.set("sym_name", builder.getStringAttr("constant." + Twine(names.size())));
      attributes.set("role", layer::RoleAttr::get(module.getContext(), layer::Role::Constant));
      attributes.set("type", TypeAttr::get(constant.getType()));
      attributes.set("initial", constant.getValue());
      name = symbols.insert(detached.create<layer::GlobalOp>(constant.getLoc(), TypeRange{},
                                                             ValueRange{}, attributes.getAttrs()),
                            module.getBody()->begin());
    }
    constant.replaceAllUsesWith(
        builder.create<layer::ReadOp>(constant.getLoc(), constant.getType(), name).getResult());
    constant.erase();
  });
}

class ProgramFuser {
 public:
  ProgramFuser(Block& program, int64_t minUncachedElements)
      : program(program),
        stored(chooseStoredValues(program, minUncachedElements)),
        groups(stored),
        builder(program.getTerminator()) {}

  void run() {
    auto tensorOps = to_vector(make_pointer_range(program.without_terminator()));
    SmallVector<std::tuple<layer::WriteOp, FusionGroup*, size_t>> writes;
    DenseMap<Attribute, FusionGroup*> writers;
    for (Operation* op : tensorOps) {
      if (auto write = dyn_cast<layer::WriteOp>(op)) {
        BufferSlice destination{getGlobalBuffer(write.getGlobalAttr(), write.getValue())};
        if (Value condition = write.getCondition()) {
          FusionGroups::addDependency(
              *writers.at(write.getGlobalAttr()),
              groups.addConditionalCopy(condition, write.getValue(), destination, write.getLoc()));
          continue;
        }
        FusionGroup& group = groups.addCopy(write.getValue(), destination, write.getLoc());
        writers[write.getGlobalAttr()] = &group;
        writes.emplace_back(write, &group, group.members.size() - 1);
      } else if (auto read = dyn_cast<layer::ReadOp>(op)) {
        slices[read] = {getGlobalBuffer(read.getGlobalAttr(), read)};
        reads[read.getGlobalAttr()].push_back(read);
      } else if (stored.contains(op->getResult(0))) {
        addStoredValue(op);
      }
    }
    for (auto [write, group, member] : writes)
      protectReaders(write, *group, group->members[member]);

    for (FusionGroup* group : groups.sortTopologically()) emitGroup(*group);
    for (Operation& op : make_early_inc_range(llvm::reverse(program)))
      if (isa<layer::LayerDialect>(op.getDialect())) op.erase();
  }

 private:
  Value createBuffer(Value tensor, FlatSymbolRefAttr global = nullptr) {
    return builder.create<kernel::BufferOp>(tensor.getLoc(), getBufferType(tensor.getType()),
                                            global, nullptr);
  }

  Value getGlobalBuffer(FlatSymbolRefAttr global, Value tensor) {
    Value& buffer = globals[global];
    return buffer = buffer ? buffer : createBuffer(tensor, global);
  }

  void addStoredValue(Operation* op) {
    auto pad = dyn_cast<layer::PadOp>(op);
    if (pad && all_of(pad.getSteps(), [](int64_t step) { return step == 1; }))
      assembleResult(pad);
    else if (auto concat = dyn_cast<layer::ConcatOp>(op))
      assembleResult(concat);
    else if (auto scatter = dyn_cast<layer::ScatterOp>(op))
      assembleResult(scatter);
    else if (auto custom = dyn_cast<layer::CustomOp>(op))
      assembleResult(custom);
    else
      groups.addDefinition(op->getResult(0));
  }

  //===- Results whose slices are written in place by their inputs' kernels ------------------===//

  Value allocateBuffer(Value tensor) { return (slices[tensor] = {createBuffer(tensor)}).buffer; }

  BufferSlice getSubslice(Value result, ArrayRef<int64_t> starts) {
    BufferSlice part = slices[result];
    part.starts.resize(starts.size());
    for (auto [start, offset] : zip(part.starts, starts)) start += offset;
    return part;
  }

  FusionGroup& copyIntoSlice(Value result, Value input, ArrayRef<int64_t> starts) {
    FusionGroup& group = groups.addCopy(input, getSubslice(result, starts), result.getLoc());
    groups.addProducer(group, result);
    return group;
  }

  static SmallVector<int64_t> getConcatOffsets(OpOperand& input) {
    auto concat = cast<layer::ConcatOp>(input.getOwner());
    SmallVector<int64_t> starts(getShape(concat).size());
    for (Value earlier : concat.getInputs().take_front(input.getOperandNumber()))
      starts[concat.getAxis()] += getShape(earlier)[concat.getAxis()];
    return starts;
  }

  /// A concat that is an input of another, as a recurrence's gates are, is assembled inside that
  /// one.
  void allocateConcat(layer::ConcatOp concat) {
    if (slices.contains(concat)) return;
    for (OpOperand& use : concat->getUses()) {
      auto outer = dyn_cast<layer::ConcatOp>(use.getOwner());
      if (!outer) continue;
      allocateConcat(outer);
      BufferSlice part = getSubslice(outer, getConcatOffsets(use));
      slices[concat] = part;
      inPlace.insert(&use);
      return;
    }
    allocateBuffer(concat);
  }

  void assembleResult(layer::ConcatOp concat) {
    allocateConcat(concat);
    for (OpOperand& input : concat->getOpOperands()) {
      if (inPlace.contains(&input))
        groups.inheritProducers(concat, input.get());
      else
        copyIntoSlice(concat, input.get(), getConcatOffsets(input));
    }
  }

  void assembleResult(layer::PadOp pad) {
    Value buffer = allocateBuffer(pad);
    copyIntoSlice(pad, pad.getInput(), pad.getStarts());
    // Each axis fills what the earlier axes left, on both sides at once where they are as wide.
    SmallVector<int64_t> box(getShape(pad));
    SmallVector<int64_t> starts(box.size());
    for (const auto& [axis, start, extent] : enumerate(pad.getStarts(), getShape(pad.getInput()))) {
      int64_t end = start + extent;
      int64_t trailing = box[axis] - end;
      auto fill = [&, axis = axis](int64_t from, int64_t width, int64_t sides) {
        if (width == 0) return;
        SmallVector<int64_t> loops = box;
        loops[axis] = width;
        Indices indices = kernel::makeLoopIndices(loops, 1);
        indices[axis] = indices[axis] + Index::makeLoop(0, sides) * end + from;
        loops.insert(loops.begin(), sides);
        GroupMember border{pad.getFill(), indices, BufferSlice{buffer, starts}};
        groups.addProducer(groups.addIsolatedGroup(border, pad.getFill(), loops, {}, pad.getLoc()),
                           pad);
      };
      fill(0, start, start == trailing ? 2 : 1);
      if (start != trailing) fill(end, trailing, 1);
      box[axis] = extent;
      starts[axis] = start;
    }
  }

  void assembleResult(layer::ScatterOp scatter) {
    Value buffer = allocateBuffer(scatter);
    updatedInPlace.insert(buffer);
    FusionGroup& start = copyIntoSlice(scatter, scatter.getInput(), {});

    SmallVector<int64_t> parallel(getShape(scatter));
    parallel.erase(parallel.begin() + scatter.getAxis());
    ArrayRef<int64_t> serial = getShape(scatter.getIndices());
    Indices indices = kernel::makeLoopIndices(parallel);
    Indices positions = kernel::makeLoopIndices(serial, static_cast<int64_t>(parallel.size()));
    indices.insert(indices.begin() + scatter.getAxis(), positions.begin(), positions.end());
    FusionGroup& group = groups.addIsolatedGroup(
        {scatter.getUpdates(), indices, BufferSlice{buffer}},
        {scatter.getUpdates(), scatter.getIndices()}, parallel, serial, scatter.getLoc());
    group.scatter = scatter;
    FusionGroups::addDependency(start, group);
    groups.addProducer(group, scatter);
  }

  /// A custom operator gets dense buffers of its own, whatever views its inputs are.
  void assembleResult(layer::CustomOp result) {
    GroupMember member{result, {}, BufferSlice{allocateBuffer(result)}};
    auto* known = find_if(calls, [&](FusionGroup* call) {
      auto first = call->members[0].value.getDefiningOp<layer::CustomOp>();
      return first.getCallee() == result.getCallee() &&
             first.getOpAttributes() == result.getOpAttributes() &&
             llvm::equal(first.getInputs(), result.getInputs()) &&
             none_of(call->members, [&](const GroupMember& other) {
               return other.value.getDefiningOp<layer::CustomOp>().getResultIndex() ==
                      result.getResultIndex();
             });
    });
    if (known != calls.end()) {
      (*known)->members.push_back(member);
      return groups.addProducer(**known, result);
    }
    SmallVector<Value> arguments;
    auto copies = map_to_vector(result.getInputs(), [&](Value input) {
      return &groups.addCopy(input, {arguments.emplace_back(createBuffer(input))}, result.getLoc());
    });
    FusionGroup& call =
        *calls.emplace_back(&groups.addIsolatedGroup(member, {}, {}, {}, result.getLoc()));
    call.arguments = arguments;
    for (FusionGroup* copy : copies) FusionGroups::addDependency(*copy, call);
    groups.addProducer(call, result);
  }

  //===- Updates in place --------------------------------------------------------------------===//

  /// Orders a write after the readers of the old value. If that would make a cycle, the new value
  /// goes through a temporary.
  void protectReaders(layer::WriteOp write, FusionGroup& writer, GroupMember& member) {
    SmallVector<FusionGroup*> readers;
    bool readsOtherElements = false;
    for (Value old : reads.lookup(write.getGlobalAttr())) {
      append_range(readers, groups.getReaders(old));
      for (const GroupMember& other : writer.members)
        if (const auto* found = other.sources.find(old); found != other.sources.end())
          readsOtherElements |= !found->second || other.indices != member.indices;
    }

    FusionGroup* last = &writer;
    if (readsOtherElements || FusionGroups::precedesAny(writer, readers)) {
      // A placeholder value represents the temporary's contents.
      Value pending = builder.create<layer::ReadOp>(write.getLoc(), write.getValue().getType(),
                                                    write.getGlobal());
      BufferSlice global = std::exchange(*member.destination, {allocateBuffer(pending)});
      last = &groups.addIsolatedGroup({pending, kernel::makeLoopIndices(getShape(pending)), global},
                                      {}, getShape(pending), {}, write.getLoc());
      FusionGroups::addDependency(writer, *last);
    }
    for (FusionGroup* reader : readers) FusionGroups::addDependency(*reader, *last);
  }

  //===- Emission ----------------------------------------------------------------------------===//

  void emitCall(const FusionGroup& group) {
    auto first = group.members[0].value.getDefiningOp<layer::CustomOp>();
    SmallVector<Type> types(first.getResultCount(), builder.getNoneType());
    SmallVector<Value> results(first.getResultCount());
    for (const GroupMember& member : group.members) {
      int64_t position = member.value.getDefiningOp<layer::CustomOp>().getResultIndex();
      types[position] = member.value.getType();
      results[position] = member.destination->buffer;
    }
    SmallVector<Value> buffers = group.arguments;
    llvm::erase(results, Value());
    buffers.append(results);
    builder.create<kernel::CallOp>(group.location, first.getCallee(), buffers,
                                   builder.getFunctionType(first.getInputs().getTypes(), types),
                                   first.getOpAttributes());
  }

  void emitGroup(FusionGroup& group) {
    if (is_contained(calls, &group)) return emitCall(group);
    // A value that is copied anyway is stored only at its destination.
    for (const GroupMember& member : group.members)
      if (member.destination && !member.scalar && groups.getDefiningGroup(member.value) == &group &&
          !updatedInPlace.contains(member.destination->buffer))
        slices.try_emplace(member.value, *member.destination);
    SmallVector<const GroupMember*> spilled;
    for (const GroupMember& member : group.members)
      if (!member.destination && !slices.contains(member.value) &&
          any_of(groups.getReaders(member.value),
                 [&](FusionGroup* reader) { return reader != &group; })) {
        allocateBuffer(member.value);
        spilled.push_back(&member);
      }

    kernel::NestOp nest = kernel::createNest(builder, group.location, group.parallel, group.serial);
    if (group.attention)
      nest.setBand(ArrayRef{group.parallel.end()[-2], group.serial.front(),
                            group.attention.getBandLow(), group.attention.getBandHigh()});
    ExpressionBuilder body(nest, slices);
    SmallVector<Value> copies;
    for (const GroupMember& member : group.members) {
      bool reduces = isa<layer::ReduceOp>(member.value.getDefiningOp());
      if (!member.destination)
        body.defineElement(member.value, reduces ? member.inputIndices : member.indices);
      else
        copies.push_back(body.getElement(
            member.value, getShape(member.value).empty() ? Indices() : member.indices));
    }
    for (const GroupMember* member : spilled)
      body.emitStore(body.getElement(member->value, member->indices), slices[member->value].buffer,
                     member->indices);
    const auto* copy = copies.begin();
    for (const GroupMember& member : group.members) {
      if (!member.destination) continue;
      if (member.scalar)
        body.emitStoreIf(*copy++, body.getElement(member.scalar, {}), member.destination->buffer);
      else if (auto op = group.scatter)
        body.emitStore(
            *copy++, member.destination->buffer,
            body.getGatherIndices(op.getIndices(), op.getAxis(), getShape(op), member.indices),
            op.getCombiner());
      else
        body.emitStore(*copy++, member.destination->buffer,
                       member.destination->translateIndices(member.indices));
    }
  }

  Block& program;
  DenseSet<Value> stored;
  FusionGroups groups;
  OpBuilder builder;
  DenseMap<Value, BufferSlice> slices;
  DenseMap<Attribute, Value> globals;
  DenseMap<Attribute, SmallVector<Value>> reads;
  DenseSet<Value> updatedInPlace;
  DenseSet<OpOperand*> inPlace;
  SmallVector<FusionGroup*> calls;
};

struct FusePass : impl::LayerFuseBase<FusePass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    hoistConstants(module);
    for (auto program : module.getOps<func::FuncOp>())
      ProgramFuser(program.front(), minUncachedElements).run();
    for (auto global : make_early_inc_range(module.getOps<layer::GlobalOp>()))
      replaceGlobal(global);
  }
};

}  // namespace
}  // namespace onnxc
