package android.content;

import android.content.res.AssetManager;
import android.net.wifi.WifiManager;

public class Context {
  public static final String WIFI_SERVICE = "wifi";
  public final WifiManager wifi = new WifiManager();
  public BroadcastReceiver receiver;

  public Context getApplicationContext() { return this; }
  public Object getSystemService(String name) { return wifi; }
  public AssetManager getAssets() { return new AssetManager(); }
  public void unregisterReceiver(BroadcastReceiver old) { receiver = null; }

  public Intent registerReceiver(BroadcastReceiver next, IntentFilter filter) {
    receiver = next;
    return null;
  }
}
