package android.os;

import java.util.TreeMap;

public final class Looper {
  static final TreeMap<Long, Runnable> DUE = new TreeMap<>();

  public static Looper getMainLooper() { return new Looper(); }

  public static void runUntil(long timeMs) {
    while (!DUE.isEmpty() && DUE.firstKey() <= timeMs) {
      SystemClock.nowMs = DUE.firstKey();
      DUE.pollFirstEntry().getValue().run();
    }
    SystemClock.nowMs = timeMs;
  }
}
