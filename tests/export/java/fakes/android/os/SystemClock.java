package android.os;

public final class SystemClock {
  public static long nowMs;

  public static long elapsedRealtime() { return nowMs; }
}
