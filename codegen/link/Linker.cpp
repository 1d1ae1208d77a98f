// Links a model's object files with the prebuilt runtime, through LLD.
#include "codegen/link/Linker.h"

#include <sys/mman.h>

#include <filesystem>
#include <list>

#include "lld/Common/Driver.h"
#include "llvm/BinaryFormat/ELF.h"
#include "llvm/BinaryFormat/Magic.h"
#include "llvm/ObjCopy/ConfigManager.h"
#include "llvm/ObjCopy/ELF/ELFObjcopy.h"
#include "llvm/ObjCopy/ObjCopy.h"
#include "llvm/Object/ArchiveWriter.h"
#include "llvm/Object/ELF.h"
#include "llvm/Support/FileOutputBuffer.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"

LLD_HAS_DRIVER(elf)

using namespace llvm;

namespace onnxc {
namespace {

using LinkResult = Expected<std::unique_ptr<MemoryBuffer>>;

constexpr const char *descriptorSymbol = "onnxc_model", *nextVariantSymbol = "onnxc_next_variant";

uint16_t getMachine(const Object& object) {
  return reinterpret_cast<const ELF::Elf64_Ehdr*>(object.data())->e_machine;
}
bool isAArch64(ArrayRef<Object> objects) { return getMachine(objects[0]) == ELF::EM_AARCH64; }
std::string getRuntimeDirectory(ArrayRef<Object> objects) {
  return getRuntimePath(isAArch64(objects) ? "aarch64/" : "");
}

/// In `arguments`, `-l:FILE` names a file of the runtime's.
LinkResult runLld(ArrayRef<Object> objects, ArrayRef<std::string> arguments) {
  std::string directory = getRuntimeDirectory(objects);
  if (!sys::fs::exists(directory + "library.o"))
    return createStringError("cannot find the runtime, which belongs in " + directory +
                             (isAArch64(objects) ? "; `tools/dev build-aarch64` builds it" : ""));
  SmallString<128> linked;
  if (std::error_code error = sys::fs::createTemporaryFile("onnxc", "", linked))
    return createStringError("cannot create a temporary file: " + error.message());
  FileRemover remover(linked);
  std::vector<std::string> command{"ld.lld", "--threads=1", "-o", linked.c_str(), "-L" + directory};

  std::list<raw_fd_ostream> files;  // LLD reads only paths, so each object gets one in memory.
  for (const Object& object : objects) {
    int descriptor = memfd_create("object", MFD_CLOEXEC);
    if (descriptor < 0) return errorCodeToError(errnoAsErrorCode());
    files.emplace_back(descriptor, /*shouldClose=*/true, /*unbuffered=*/true) << object;
    command.push_back("/proc/self/fd/" + std::to_string(descriptor));
  }
  append_range(command, arguments);

  std::vector<const char*> argv;
  for (const std::string& argument : command) argv.push_back(argument.c_str());
  std::string messages;
  raw_string_ostream stream(messages);
  if (lld::lldMain(argv, stream, stream, {{lld::Gnu, &lld::elf::link}}).retCode)
    return createStringError("linking failed: " + StringRef(messages).trim());
  return errorOrToExpected(MemoryBuffer::getFile(linked));
}

/// The runtime's copy of the C++ library is private, so the user's code links its own.
void addUserFiles(ArrayRef<std::string> files, std::vector<std::string>& arguments) {
  if (files.empty()) return;
  for (const std::string& file : files) {
    // An absolute path cannot be mistaken for a flag.
    std::filesystem::path path = std::filesystem::absolute(file);
    arguments.push_back(path);
    if (path.extension() == ".so") arguments.push_back("-rpath=" + path.parent_path().string());
  }
  append_values(arguments, "--no-undefined", "--allow-shlib-undefined", "--exclude-libs=ALL",
                "-l:libstdc++.a", "-l:libgcc.a", "-l:libgcc_eh.a", "-l:librt.so.1");
}

/// --defsym gives an alias no size, and GCC's copy relocation would then copy no bytes of it.
void setAliasSizes(MutableArrayRef<uint8_t> binary) {
  using Symbol = object::ELF64LE::Sym;
  auto file = cantFail(object::ELF64LEFile::create(toStringRef(binary)));
  for (const auto& section : cantFail(file.sections())) {
    if (section.sh_type != ELF::SHT_DYNSYM) continue;
    MutableArrayRef symbols(reinterpret_cast<Symbol*>(&binary[section.sh_offset]),
                            section.sh_size / sizeof(Symbol));
    for (Symbol& alias : symbols)
      for (const Symbol& symbol : symbols)
        if (alias.st_size == 0 && alias.isDefined() && symbol.st_value == alias.st_value)
          alias.st_size = symbol.st_size;
  }
}

Error linkAgainstGlibc(const LinkInputs& model, std::vector<std::string> arguments,
                       StringRef path) {
  addUserFiles(model.files, arguments);
  // The loader holds thread-local storage, and on AArch64 the stack protector's guard.
  if (!model.files.empty() || isAArch64(model.objects)) arguments.emplace_back("-l:ld.so");
  append_values(arguments, "--eh-frame-hdr", "--gc-sections", "--icf=all", "--strip-all", "-znow",
                "-O2", "--hash-style=gnu", "-l:libm.so.6", "-l:libdl.so.2", "-l:libpthread.so.0",
                "-l:libc.so.6", "-l:libc_nonshared.a", "-l:crtendS.o", "-l:crtn.o");
  LinkResult linked = runLld(model.objects, arguments);
  if (!linked) return linked.takeError();
  auto file =
      FileOutputBuffer::create(path, (*linked)->getBufferSize(), FileOutputBuffer::F_executable);
  if (!file) return createFileError(path, file.takeError());
  copy((*linked)->getBuffer(), (*file)->getBufferStart());
  setAliasSizes({(*file)->getBufferStart(), (*file)->getBufferSize()});
  if (Error error = (*file)->commit()) return createFileError(path, std::move(error));
  return Error::success();
}

/// Merges `objects` into one whose only global symbol is its descriptor, to avoid name conflicts.
Expected<Object> localizeSymbols(ArrayRef<Object> objects, StringRef descriptor,
                                 StringRef nextVariant = nextVariantSymbol) {
  LinkResult merged = runLld(objects, {"--relocatable"});
  if (!merged) return merged.takeError();
  auto binary = object::createBinary(**merged);
  if (!binary) return binary.takeError();

  objcopy::ConfigManager config;
  config.Common.SymbolsToRename = {{descriptorSymbol, descriptor},
                                   {nextVariantSymbol, nextVariant}};
  cantFail(config.Common.SymbolsToKeepGlobal.addMatcher(objcopy::NameOrPattern::create(
      descriptorSymbol, objcopy::MatchStyle::Literal, [](Error error) { return error; })));
  Object localized;
  raw_svector_ostream stream(localized);
  if (Error error = objcopy::executeObjcopyOnBinary(config, **binary, stream)) return error;
  return localized;
}

}  // namespace

std::string getRuntimePath(StringRef name) {
  std::string self = sys::fs::getMainExecutable("onnxc", nullptr);
  return (sys::path::parent_path(sys::path::parent_path(self)) + "/lib/onnxc/" + name).str();
}

Expected<Object> embedModelFile(std::string file, const Object& code) {
  using namespace objcopy;
  uint16_t machine = getMachine(code);
  // A large section is placed where it does not come between code and the data that it must reach.
  SectionFlag flags = SecAlloc | SecReadonly | (machine == ELF::EM_X86_64 ? SecLarge : SecNone);
  CommonConfig config;
  config.OutputArch = MachineInfo(machine, /*Is64=*/true, /*IsLittle=*/true);
  config.SectionsToRename[".data"] = {".data", ".lrodata", flags};
  Object object;
  raw_svector_ostream stream(object);
  auto contents = MemoryBuffer::getMemBuffer(file, "model");
  if (Error error = elf::executeObjcopyOnRawBinary(config, {}, *contents, stream)) return error;
  return object;
}

Expected<std::vector<Object>> joinVariants(ArrayRef<std::vector<Object>> variants) {
  if (variants.size() == 1) return variants.front();
  auto getSymbolName = [&](size_t i) -> std::string {
    if (i == variants.size()) return nextVariantSymbol;
    return i == 0 ? descriptorSymbol : "variant" + std::to_string(i);
  };
  std::vector<Object> joined(variants.size());
  for (auto [i, objects] : enumerate(variants))
    if (Error error =
            localizeSymbols(objects, getSymbolName(i), getSymbolName(i + 1)).moveInto(joined[i]))
      return error;
  return joined;
}

Error linkExecutable(const LinkInputs& model, StringRef output) {
  std::string loader =
      isAArch64(model.objects) ? "/lib/ld-linux-aarch64.so.1" : "/lib64/ld-linux-x86-64.so.2";
  return linkAgainstGlibc(model,
                          {"-pie", "--dynamic-linker=" + loader, "-l:Scrt1.o", "-l:crti.o",
                           "-l:crtbeginS.o", "-l:trainer.o"},
                          output);
}

Error linkShared(const LinkInputs& model, StringRef name, StringRef output) {
  Expected<Object> localized = localizeSymbols(model.objects, descriptorSymbol);
  if (!localized) return localized.takeError();
  return linkAgainstGlibc(
      {{*localized}, model.files},
      {"-shared", "-Bsymbolic", ("-soname=" + sys::path::filename(output)).str(),
       ("--defsym=" + name + "_model=" + descriptorSymbol).str(), "-l:crti.o", "-l:crtbeginS.o",
       "-l:library.o"},
      output);
}

// The runtime is a member of its own, so a program with several models links it only once.
Error linkStatic(const LinkInputs& model, StringRef name, StringRef output) {
  Expected<Object> localized = localizeSymbols(model.objects, (name + "_model").str());
  if (!localized) return localized.takeError();
  std::vector<NewArchiveMember> members;
  members.emplace_back(MemoryBufferRef(*localized, "model.o"));
  std::vector<std::string> files = model.files;
  files.push_back(getRuntimeDirectory(model.objects) + "library.o");
  for (const std::string& file : files) {
    auto member = NewArchiveMember::getFile(file, /*Deterministic=*/true);
    if (!member) return createFileError(file, member.takeError());
    if (identify_magic(member->Buf->getBuffer()) != file_magic::elf_relocatable)
      return createStringError("a static library takes only object files, which " + file +
                               " is not");
    members.push_back(std::move(*member));
    members.back().MemberName = sys::path::filename(members.back().MemberName);
  }
  if (Error error = writeArchive(output, members, SymtabWritingMode::NormalSymtab,
                                 object::Archive::K_GNU, /*Deterministic=*/true, /*Thin=*/false))
    return createFileError(output, std::move(error));
  return Error::success();
}

}  // namespace onnxc
