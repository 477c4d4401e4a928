package android.widget;

import android.content.Context;

public class TextView {
  private CharSequence text;
  public boolean fitsSystemWindows;

  public TextView(Context context) {}
  public final void setText(CharSequence next) { text = next; }
  public void setFitsSystemWindows(boolean fits) { fitsSystemWindows = fits; }
  public CharSequence getText() { return text; }
}
