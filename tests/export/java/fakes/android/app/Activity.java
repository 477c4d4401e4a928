package android.app;

import android.content.Context;
import android.os.Bundle;
import android.widget.TextView;

/** The user grants whatever is asked for. */
public class Activity extends Context {
  public TextView content;
  private int permission = -1;

  protected void onCreate(Bundle saved) {}
  protected void onResume() {}
  protected void onPause() {}
  protected void onDestroy() {}
  public void setContentView(TextView view) { content = view; }
  public int checkSelfPermission(String name) { return permission; }
  public final void requestPermissions(String[] names, int code) { permission = 0; }

  public final void live(Runnable meanwhile) {
    onCreate(null);
    if (!content.fitsSystemWindows) throw new AssertionError("From API 35, the status bar covers this view.");
    onResume();
    meanwhile.run();
    onPause();
    onDestroy();
  }
}
