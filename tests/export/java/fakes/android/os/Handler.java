package android.os;

public class Handler {
  public Handler(Looper looper) {}
  public final boolean postDelayed(Runnable task, long delayMs) { return Looper.DUE.put(SystemClock.nowMs + delayMs, task) == null; }
  public final void removeCallbacksAndMessages(Object token) { Looper.DUE.clear(); }
}
