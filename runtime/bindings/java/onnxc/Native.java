package onnxc;

import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_FLOAT;
import static java.lang.foreign.ValueLayout.JAVA_INT;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import java.lang.foreign.FunctionDescriptor;
import java.lang.foreign.Linker;
import java.lang.foreign.MemoryLayout;
import java.lang.invoke.MethodHandle;

/** The C API's signatures. Each takes the function's address first, so one serves every library. */
final class Native {
  static final MethodHandle VERSION = createHandle(JAVA_INT);
  static final MethodHandle LAST_ERROR = createHandle(ADDRESS);
  static final MethodHandle COUNT = createHandle(JAVA_LONG, ADDRESS, JAVA_INT);
  static final MethodHandle DESCRIBE = createHandle(JAVA_INT, ADDRESS, JAVA_INT, JAVA_LONG, ADDRESS);
  static final MethodHandle CREATE = createHandle(JAVA_INT, ADDRESS, ADDRESS, ADDRESS);
  static final MethodHandle DESTROY =
      Linker.nativeLinker().downcallHandle(FunctionDescriptor.ofVoid(ADDRESS));
  static final MethodHandle SCORE = createHandle(JAVA_INT, ADDRESS, ADDRESS, JAVA_LONG, ADDRESS);
  static final MethodHandle RUN = createHandle(JAVA_INT, ADDRESS, ADDRESS, JAVA_LONG);
  static final MethodHandle INSTANCE_ONLY = createHandle(JAVA_INT, ADDRESS);
  static final MethodHandle SET_LENGTH = createHandle(JAVA_INT, ADDRESS, JAVA_LONG);
  static final MethodHandle TRANSFER =
      createHandle(JAVA_INT, ADDRESS, JAVA_INT, ADDRESS, ADDRESS, JAVA_LONG);
  static final MethodHandle BLEND = createHandle(JAVA_INT, ADDRESS, ADDRESS, JAVA_FLOAT);
  static final MethodHandle FILE = createHandle(JAVA_INT, ADDRESS, JAVA_INT, ADDRESS);

  interface Call<T> {
    T run() throws Throwable;
  }

  /** Method handles declare that they throw anything, which these cannot. */
  static <T> T call(Call<T> call) {
    try {
      return call.run();
    } catch (RuntimeException | Error unchecked) {
      throw unchecked;
    } catch (Throwable impossible) {
      throw new AssertionError(impossible);
    }
  }

  private static MethodHandle createHandle(MemoryLayout result, MemoryLayout... arguments) {
    return Linker.nativeLinker().downcallHandle(FunctionDescriptor.of(result, arguments));
  }

  private Native() {}
}
